"""Gas classification under sensor drift: python -m examples.tasks.tabular"""

from pathlib import Path

import torch.nn.functional as F
from torch import nn

from ..pipeline.data.sensors import load_sensor_domains
from .training import Problem, create_loader, predict, run_example


def create_problem(data: Path, source: str, target: str) -> Problem:
    source_samples, (features, labels) = load_sensor_domains(data, "gas", [source, target])
    model = nn.Sequential(
        nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 6)
    )
    return Problem(
        model,
        source=create_loader(source_samples, 64),
        target=create_loader([features], 64),
        compute_loss=lambda batch: F.cross_entropy(model(batch[0]), batch[1]),
        measure=lambda: 100 * (predict(model, features).argmax(1) == labels).float().mean().item(),
        step_count=500,
        learning_rate=3e-3,
    )


if __name__ == "__main__":
    run_example(create_problem, "2", "6", "accuracy")
