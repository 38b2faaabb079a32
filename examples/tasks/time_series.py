"""Activity recognition across people: python -m examples.tasks.time_series"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Problem, compute_macro_f1, create_loader, predict, run_example


def load_subject(data: Path, subject: str, split: str) -> tuple[Tensor, Tensor]:
    """Return the windows, standardized by their own channel statistics as in AdaTime."""
    with np.load(data / "har" / f"subject{subject}.npz") as arrays:
        windows, labels = (torch.from_numpy(arrays[f"{split}_{x}"]) for x in ("samples", "labels"))
    std, mean = torch.std_mean(windows.float(), dim=(0, 2), keepdim=True)
    return (windows - mean) / std, labels.long()


def create_problem(data: Path, source: str, target: str) -> Problem:
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((9, 32), (32, 64), (64, 64)):
        convolution = nn.Conv1d(in_channels, out_channels, 7, stride=2, padding=3)
        layers += [convolution, nn.BatchNorm1d(out_channels), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 6))

    def measure_f1() -> float:
        windows, labels = load_subject(data, target, "test")
        classes = torch.arange(6)
        predictions = predict(model, windows).argmax(dim=1)
        return compute_macro_f1(predictions[:, None] == classes, labels[:, None] == classes)

    return Problem(
        model,
        source=create_loader(load_subject(data, source, "train"), 32),
        target=create_loader(load_subject(data, target, "train")[:1], 32),
        compute_loss=lambda batch: F.cross_entropy(model(batch[0]), batch[1]),
        measure=measure_f1,
        step_count=400,
        learning_rate=3e-3,
    )


if __name__ == "__main__":
    run_example(create_problem, "12", "16", "macro-F1")
