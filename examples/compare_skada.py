"""How long the default takes to reach the final accuracy of MCC, in skada and written by hand.

    pip install skada skorch
    python -m examples.compare_skada --data data [--fine-tune]

All methods use Adam at a constant rate and the same batch size. The default runs with fractions of
MCC's steps, because its warm-up depends on the length of the run.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from skada.deep import MCC
from torch import Tensor, nn

import uda_regularizers as udar

from .pipeline.data.features import Normalizer
from .pipeline.data.tasks import load_task
from .pipeline.experiments.networks import build_network
from .pipeline.experiments.studies import OFFICE_31_DOMAINS, list_pair_tasks
from .pipeline.reporting.markdown import format_table
from .pipeline.settings import Settings, make_settings
from .tasks.training import create_loader, predict, repeat_loader


class Workload(NamedTuple):
    images: Tensor
    labels: Tensor
    target: Tensor
    batch_size: int
    rate: float
    epochs: int

    @property
    def step_count(self) -> int:
        """An epoch of skada covers the larger domain."""
        return self.epochs * (max(len(self.images), len(self.target)) // self.batch_size)


def train_with_skada(model: nn.Module, workload: Workload) -> None:
    options = {"layer_name": "0", "reg": 1.0, "optimizer": torch.optim.Adam, "lr": workload.rate}
    options |= {"batch_size": workload.batch_size, "max_epochs": workload.epochs}
    target_markers = torch.full((len(workload.target),), -1)
    MCC(model, T=2.5, train_split=None, verbose=0, **options).fit(
        torch.cat([workload.images, workload.target]).numpy(),
        torch.cat([workload.labels, target_markers]).numpy(),
        sample_domain=torch.cat([torch.ones_like(workload.labels), target_markers]).numpy(),
    )


def train_in_loop(default_fraction: float | None, model: nn.Module, workload: Workload) -> None:
    """Train the default for `default_fraction` of the steps, or with None MCC for all of them."""
    optimizer = torch.optim.Adam(model.parameters(), workload.rate)
    target_loader = create_loader([workload.target], workload.batch_size)
    target_batches = repeat_loader(target_loader)
    step_count = round((default_fraction or 1) * workload.step_count)

    def add_confusion(loss: Tensor) -> Tensor:
        probabilities = (model(next(target_batches)[0]) / 2.5).softmax(dim=1)
        weights = 1 + torch.exp(-torch.special.entr(probabilities.detach()).sum(1, keepdim=True))
        confusion = (probabilities * weights).T @ probabilities
        return loss + 1 - (confusion / confusion.sum(dim=1)).trace() / len(confusion)

    add_terms: Callable[[Tensor], Tensor] = add_confusion
    if default_fraction is not None:
        add_terms = udar.attach(model, optimizer, target=target_loader, total_steps=step_count)
    source_loader = create_loader([workload.images, workload.labels], workload.batch_size)
    for x, y in itertools.islice(repeat_loader(source_loader), step_count):
        loss = add_terms(F.cross_entropy(model(x), y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


METHODS: dict[str, Callable[[nn.Module, Workload], None]] = {
    "MCC in skada": train_with_skada,
    "MCC by hand": functools.partial(train_in_loop, None),
    **{
        f"The default, {fraction:.0%} of the steps": functools.partial(train_in_loop, fraction)
        for fraction in (0.25, 0.5, 1.0)
    },
}


def measure_methods(settings: Settings, data: Path) -> Iterator[tuple[float, float]]:
    """Yield the target accuracy and the seconds of each of `METHODS`."""
    task = load_task(settings, data)
    (images, labels), (target, target_labels) = task.sources[0].train, task.target.train
    normalize = Normalizer(settings.network, torch.device("cpu"), torch.contiguous_format)
    epochs = round(settings.steps * settings.rows / max(len(images), len(target)))
    workload = Workload(
        normalize(images), labels, normalize(target), settings.rows, settings.rate, epochs
    )
    for train_model in METHODS.values():
        torch.manual_seed(settings.seed)
        model = build_network(settings, workload.images, len(task.class_names))
        start = time.perf_counter()
        train_model(model, workload)
        seconds = time.perf_counter() - start
        logits = predict(model.eval(), workload.target, batch_size=128)
        yield 100 * (logits.argmax(dim=1) == target_labels).float().mean().item(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fine-tune", action="store_true", help="train all of ResNet-18")
    arguments = parser.parse_args()
    tasks = list_pair_tasks("office31", OFFICE_31_DOMAINS)
    overrides: dict[str, Any] = {}
    if arguments.fine_tune:
        tasks = ["officecaltech-amazon-caltech"]
        overrides = {"frozen": False, "rows": 16, "steps": 140, "rate": 3e-4}
    cases = [make_settings("cpu", task, "erm", arguments.seed, **overrides) for task in tasks]
    results = zip(*(list(measure_methods(case, arguments.data)) for case in cases), strict=True)
    rows = [
        [name, *(f"{statistics.mean(column):.1f}" for column in zip(*runs, strict=True))]
        for name, runs in zip(METHODS, results, strict=True)
    ]
    print(format_table(["Method", "Accuracy", "Seconds"], rows))


if __name__ == "__main__":
    main()
