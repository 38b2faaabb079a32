"""Train a small timm model on upright digits, and test it on digits rotated by 30 degrees.

The digits are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak 1998). One half
is the labelled source. The other half is rotated, and its labels are used only for evaluation.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate
from tqdm import tqdm

import uda_regularizers as udar

ROTATION_DEGREES, BATCH_SIZE = 30, 128


def load_datasets() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    images = F.pad(F.interpolate(images, 12, mode="bilinear"), (2, 2, 2, 2))
    labels = torch.tensor(digits.target)
    rotated = rotate(images[1::2], ROTATION_DEGREES, InterpolationMode.BILINEAR)
    return TensorDataset(images[::2], labels[::2]), TensorDataset(rotated, labels[1::2])


def build_model() -> nn.Module:
    """Return timm's ResNetV2-18, reduced to two blocks with group norm."""
    architecture = {"layers": [1, 1], "channels": (32, 64), "stem_chs": 16}
    norm_layer = functools.partial(timm.layers.GroupNormAct, num_groups=8)
    options: dict[str, Any] = {
        "in_chans": 1,
        "num_classes": 10,
        "norm_layer": norm_layer,
        **architecture,
    }
    return timm.create_model("resnetv2_18", **options)


def train_model(
    source: TensorDataset, target_images: Tensor | None, epochs: int, seed: int
) -> nn.Module:
    torch.manual_seed(seed)
    model = build_model()
    loader = DataLoader(source, BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader))
    uda = None
    if target_images is not None:
        target_loader = DataLoader(
            TensorDataset(target_images), BATCH_SIZE, shuffle=True, drop_last=True
        )
        uda = udar.attach(model, optimizer, target=target_loader)

    for _ in tqdm(range(epochs), "source only" if uda is None else "adapted", unit="epoch"):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            if uda is not None:
                loss = uda(loss)  # The one line.
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return model.eval()


def plot_predictions(target: TensorDataset, predictions: dict[str, Tensor], path: Path) -> None:
    images, labels = target.tensors
    sample_indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:14]
    figure = Figure(figsize=(11, 3), layout="constrained")
    grid = figure.add_gridspec(len(predictions))
    for row_index, (name, predicted_labels) in enumerate(predictions.items()):
        subfigure = figure.add_subfigure(grid[row_index])
        subfigure.suptitle(
            f"{name}: {(predicted_labels == labels).float().mean():.1%} of the target right"
        )
        for axes, index in zip(
            subfigure.subplots(1, len(sample_indices)), sample_indices, strict=True
        ):
            is_correct = predicted_labels[index] == labels[index]
            axes.imshow(images[index, 0].numpy(), cmap="gray_r")
            title = f"{predicted_labels[index]} {'✓' if is_correct else '✗'}"
            axes.set_title(title, color="tab:blue" if is_correct else "tab:red")
            axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--picture", type=Path, default=Path("quickstart.png"))
    arguments = parser.parse_args()
    source, target = load_datasets()
    images, labels = target.tensors
    predictions = {}
    for name, target_images in (("Source only", None), ("With the one line", images)):
        model = train_model(source, target_images, arguments.epochs, arguments.seed)
        with torch.no_grad():
            predictions[name] = model(images).argmax(dim=1)
    for name, predicted_labels in predictions.items():
        print(f"{name}: target accuracy {(predicted_labels == labels).float().mean():.1%}")
    plot_predictions(target, predictions, arguments.picture)
    print(f"Saved {arguments.picture}")


if __name__ == "__main__":
    main()
