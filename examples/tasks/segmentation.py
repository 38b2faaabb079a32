"""Retinal vessels across cameras: python -m examples.tasks.segmentation"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms.functional import pil_to_tensor

from uda_integrations.images import read_image

from .training import Problem, compute_macro_f1, create_loader, predict, run_example

CROP_SIZE = 48
CLASS_WEIGHTS = torch.tensor([1.0, 2.0])


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(create_block(*pair) for pair in ((3, 8), (8, 16), (16, 32)))
        self.up = nn.ModuleList(create_block(*pair) for pair in ((48, 16), (24, 8)))
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, skips[-1].shape[2:]), skips.pop()], dim=1))
        return self.head(x)


class Crops(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: Tensor, masks: Tensor) -> None:
        self.images, self.masks = images, masks

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        top, left = (int(torch.randint(size - CROP_SIZE, ())) for size in self.masks.shape[1:])
        window = index, ..., slice(top, top + CROP_SIZE), slice(left, left + CROP_SIZE)
        return self.images[window], self.masks[window]


def create_block(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channel_count in (in_channels, out_channels):
        convolution = nn.Conv2d(channel_count, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers)


@functools.cache
def load_domain(directory: Path) -> tuple[Tensor, Tensor]:
    images, masks = (
        torch.stack([pil_to_tensor(read_image(x)) for x in sorted((directory / name).iterdir())])
        for name in ("images", "labels")
    )
    std, mean = torch.std_mean(images.float(), dim=(2, 3), keepdim=True)
    return (images - mean) / std, (masks[:, 0] > 127).long()


def create_problem(data: Path, source: str, target: str) -> Problem:
    images, masks = load_domain(data / "retina" / target)
    model = UNet().to(memory_format=torch.channels_last)

    def measure_dice() -> float:
        logits = predict(model, images, batch_size=1)
        is_vessel = logits[:, 1] > logits[:, 0]
        return compute_macro_f1(is_vessel.reshape(-1, 1), masks.view(-1, 1) == 1)

    return Problem(
        model,
        source=create_loader(Crops(*load_domain(data / "retina" / source)), 12),
        target=create_loader(Crops(images, masks), 12),
        compute_loss=lambda batch: F.cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS),
        measure=measure_dice,
        step_count=300,
        learning_rate=2e-2,
    )


if __name__ == "__main__":
    run_example(create_problem, "drive", "chase", "Dice")
