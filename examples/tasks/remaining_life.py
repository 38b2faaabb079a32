"""Regression of a turbofan's remaining cycles: python -m examples.tasks.remaining_life"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Problem, create_loader, predict, run_example

WINDOW_SIZE, MAX_CYCLE_COUNT = 30, 125
# The columns of the 14 sensors that vary in FD001.
SENSOR_COLUMNS = [4 + sensor for sensor in (2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21)]


def load_windows(path: Path) -> list[Tensor]:
    """Return each engine's windows, `(window_count, sensors, WINDOW_SIZE)`, in order of time."""
    table = torch.from_numpy(np.loadtxt(path, np.float32))
    engines = [table[table[:, 0] == engine][:, SENSOR_COLUMNS] for engine in table[:, 0].unique()]
    return [engine.unfold(0, WINDOW_SIZE, 1) for engine in engines]


def create_problem(data: Path, source: str, target: str) -> Problem:
    engines = load_windows(data / "cmapss" / f"train_{source}.txt")
    cycles = torch.cat([torch.arange(len(engine)).flip(0) for engine in engines])
    windows, labels = torch.cat(engines), cycles.clamp_max(MAX_CYCLE_COUNT) / MAX_CYCLE_COUNT
    std, mean = torch.std_mean(windows, dim=(0, 2), keepdim=True)
    target_path = data / "cmapss" / f"test_{target}.txt"
    target_engines = [(engine - mean) / std for engine in load_windows(target_path)]
    model = nn.Sequential(
        *(nn.Conv1d(len(SENSOR_COLUMNS), 32, 6, 2), nn.ReLU(), nn.Conv1d(32, 32, 5, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(160, 64), nn.ReLU(), nn.Linear(64, 1)),
    )

    def measure_rmse() -> float:
        """Measure each engine's last window, as the benchmark does."""
        expected = np.loadtxt(data / "cmapss" / f"RUL_{target}.txt").clip(max=MAX_CYCLE_COUNT)
        last_windows = torch.stack([engine[-1] for engine in target_engines])
        actual = MAX_CYCLE_COUNT * predict(model, last_windows)[:, 0].clamp(0, 1)
        return float(np.sqrt(np.mean((actual.numpy() - expected) ** 2)))

    return Problem(
        model,
        source=create_loader([(windows - mean) / std, labels[:, None]], 64),
        target=create_loader([torch.cat(target_engines)], 64),
        compute_loss=lambda batch: F.mse_loss(model(batch[0]), batch[1]),
        measure=measure_rmse,
        step_count=600,
        learning_rate=3e-3,
    )


if __name__ == "__main__":
    run_example(create_problem, "FD001", "FD003", "RMSE")
