"""The training loop that every task shares."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import uda_regularizers as udar


class Problem(NamedTuple):
    """A model and its data. Only `measure` reads the target's labels."""

    model: nn.Module
    source: Iterable[Any]
    target: Iterable[Any]
    compute_loss: Callable[[Any], Tensor]
    measure: Callable[[], float]
    step_count: int
    learning_rate: float


type CreateProblem = Callable[[Path, str, str], Problem]
"""From the data directory and the names of the source and the target."""


def train(
    problem: Problem, regularizers: Sequence[udar.Regularizer] | None = None, **options: Any
) -> udar.Adapter:
    """Train with the default recipe, or with `regularizers`. An empty list means source only."""
    model, step_count = problem.model.train(), problem.step_count
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, problem.learning_rate, step_count, pct_start=0.1, cycle_momentum=False
    )
    options |= {"regularizers": regularizers, "total_steps": step_count}
    uda = udar.attach(model, optimizer, target=problem.target, **options)
    for batch in itertools.islice(repeat_loader(problem.source), step_count):
        loss = uda(problem.compute_loss(batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    model.eval()
    return uda


def create_loader(data: Dataset[Any] | Sequence[Tensor], batch_size: int) -> DataLoader[Any]:
    dataset = data if isinstance(data, Dataset) else TensorDataset(*data)
    return DataLoader(dataset, batch_size, shuffle=True, drop_last=True)


def repeat_loader(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor, batch_size: int = 256) -> Tensor:
    return torch.cat([model(batch) for batch in inputs.split(batch_size)])


def compute_macro_f1(predictions: Tensor, labels: Tensor) -> float:
    """Return the mean F1, in percent, of the columns of two Boolean matrices that have a label."""
    f1 = 2 * (predictions & labels).sum(dim=0) / (predictions.sum(dim=0) + labels.sum(dim=0))
    return 100 * f1[labels.any(dim=0)].mean().item()


def run_example(create_problem: CreateProblem, source: str, target: str, metric: str) -> None:
    """Train on the source alone and then with the default, and print the target's `metric`."""
    parser = argparse.ArgumentParser(description=f"Compare the {metric} with and without uda(loss)")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data directory")
    parser.add_argument("--source", default=source)
    parser.add_argument("--target", default=target)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    methods: dict[str, list[udar.Regularizer] | None] = {"Source only": [], "Adapted": None}
    for name, regularizers in methods.items():
        torch.manual_seed(arguments.seed)
        problem = create_problem(arguments.data, arguments.source, arguments.target)
        train(problem, regularizers)
        print(f"{name}: {metric} {problem.measure():.1f}")
