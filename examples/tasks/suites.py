"""The rows of the tasks' evaluation, and their tables."""

import csv
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..pipeline.reporting.markdown import format_mean_with_error, format_table
from . import angle, attributes, remaining_life, segmentation, tabular, text, time_series
from .training import CreateProblem

RESULTS_PATH = Path(__file__).parents[1] / "results" / "tasks.csv"
COLUMNS = ("suite", "pair", "method", "seed", "value")
SEEDS = (0, 1, 2)
METHOD_TITLES = {
    "source": "Source only",
    "recommended": "Default",
    "dann": "DANN",
    "coral": "CORAL",
    "mcc": "MCC",
}
_ALL, _WITHOUT_MCC, _DEFAULT_ONLY = (tuple(METHOD_TITLES)[:count] for count in (5, 4, 2))
_DIGITS, _COLOUR_DIGITS = ("usps-mnist", "mnist-usps"), ("mnistm-usps", "usps-mnistm")

type Results = dict[tuple[str, str, str, int], float]


class Suite(NamedTuple):
    """A row. Each of `pairs` is `source-target`."""

    title: str
    create_problem: CreateProblem
    pairs: tuple[str, ...]
    methods: tuple[str, ...] = _DEFAULT_ONLY


_create_binary = partial(attributes.create_problem, attributes=["even"])
_create_rare = partial(attributes.create_problem, attributes=["three"])
SUITES = {
    "text": Suite("Text, accuracy", text.create_problem, ("books-kitchen",), _ALL),
    "lora": Suite(
        "Text with LoRA, accuracy", partial(text.create_problem, uses_lora=True), ("books-kitchen",)
    ),
    "har": Suite(
        "Time series, macro-F1",
        time_series.create_problem,
        ("2-11", "6-23", "7-13", "9-18", "12-16"),
        _ALL,
    ),
    "gas": Suite("Tabular, accuracy", tabular.create_problem, ("2-3", "2-4", "2-6"), _ALL),
    "chase": Suite(
        "Vessels, DRIVE to CHASE, Dice", segmentation.create_problem, ("drive-chase",), _ALL
    ),
    "drive": Suite(
        "Vessels, CHASE to DRIVE, Dice", segmentation.create_problem, ("chase-drive",), _ALL
    ),
    "life": Suite(
        "Remaining life, RMSE", remaining_life.create_problem, ("FD001-FD003",), _WITHOUT_MCC
    ),
    "angle": Suite("Angle, RMSE", angle.create_problem, _DIGITS, _WITHOUT_MCC),
    "multilabel": Suite("Multi-label, macro-F1", attributes.create_problem, _DIGITS, _WITHOUT_MCC),
    "binary": Suite("Binary, F1", _create_binary, _DIGITS, _WITHOUT_MCC),
    "rare": Suite("Binary with 10% positives, F1", _create_rare, _DIGITS, _WITHOUT_MCC),
    "angle-held-out": Suite("Angle, held out, RMSE", angle.create_problem, _COLOUR_DIGITS),
    "multilabel-held-out": Suite(
        "Multi-label, held out, macro-F1", attributes.create_problem, _COLOUR_DIGITS
    ),
    "vessels-same": Suite("Vessels, no shift, Dice", segmentation.create_problem, ("drive-drive",)),
    "life-same": Suite(
        "Remaining life, no shift, RMSE", remaining_life.create_problem, ("FD001-FD001",)
    ),
    "angle-range": Suite(
        "Angle, a third of the range, RMSE",
        partial(angle.create_problem, min_target_angle=1 / 3),
        _DIGITS,
    ),
    "multilabel-same": Suite(
        "Multi-label, no shift, macro-F1", attributes.create_problem, ("mnist-mnist",)
    ),
    "multilabel-subset": Suite(
        "Multi-label, three digits, macro-F1",
        partial(attributes.create_problem, target_digits=(1, 4, 8)),
        _DIGITS,
    ),
    "binary-subset": Suite(
        "Binary, a fifth positive, F1",
        partial(_create_binary, target_digits=(1, 3, 4, 5, 7)),
        _DIGITS,
    ),
}


def read_results(path: Path) -> Results:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {(suite, pair, method, int(seed)): float(x) for suite, pair, method, seed, x in rows}


def render_table(results: Results) -> str:
    """Return the means over each suite's pairs, with the standard error over the seeds."""

    def format_cell(name: str, method: str) -> str:
        keys = [[(name, pair, method, seed) for pair in SUITES[name].pairs] for seed in SEEDS]
        if not all(key in results for seed_keys in keys for key in seed_keys):
            return ""
        return format_mean_with_error([statistics.mean(map(results.__getitem__, x)) for x in keys])

    rows = [
        [suite.title, *(format_cell(name, method) for method in METHOD_TITLES)]
        for name, suite in SUITES.items()
    ]
    return format_table(["Task", *METHOD_TITLES.values()], rows)
