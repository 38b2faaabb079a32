"""Regression of a digit's rotation across data sets: python -m examples.tasks.angle"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from .digits import create_network, load_digits
from .training import Problem, create_loader, predict, run_example

MAX_DEGREES = 45


def rotate_images(images: Tensor, low: float = -1) -> tuple[Tensor, Tensor]:
    """Return randomly rotated images, and their angles from `low` to 1, in `MAX_DEGREES`."""
    angles = torch.empty(len(images), 1).uniform_(low, 1)
    cos, sin = (function(math.radians(MAX_DEGREES) * angles) for function in (torch.cos, torch.sin))
    transform = torch.cat([cos, -sin, 0 * cos, sin, cos, 0 * cos], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False), angles


def create_problem(data: Path, source: str, target: str, min_target_angle: float = -1) -> Problem:
    (source_images, _), (target_images, _) = load_digits(data, source, target)
    images, angles = rotate_images(target_images, min_target_angle)
    model = create_network(images.shape[1], 1)
    return Problem(
        model,
        source=create_loader(rotate_images(source_images), 64),
        target=create_loader([images], 64),
        compute_loss=lambda batch: F.mse_loss(model(batch[0]), batch[1]),
        measure=lambda: MAX_DEGREES * F.mse_loss(predict(model, images), angles).sqrt().item(),
        step_count=400,
        learning_rate=3e-3,
    )


if __name__ == "__main__":
    run_example(create_problem, "usps", "mnist", "RMSE in degrees")
