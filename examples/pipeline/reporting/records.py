"""Exporting run results to CSV files, and reading them. Tables depend only on these files."""

import collections
import csv
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uda_integrations.cli.files import write_atomically

from ..execution.run_directory import Result
from ..experiments.evaluation import iterate_selection_groups
from ..experiments.studies import (
    DIGIT_TASKS,
    ROTATED_TASKS,
    list_single_source_tasks,
)
from ..settings import Settings, format_variant
from .selection import SELECTION_RULES, select_evaluation

COLUMNS = ("preset", "task", "method", "seed", "selection", "accuracy")
_METRICS = ("accuracy", "auroc")
_KEY_COLUMNS = ("preset", "task", "variant", "method", "seed", "selection")
_COLUMNS_BY_FILE = {
    "digits": COLUMNS,
    "multi_source": COLUMNS,
    "other": (*COLUMNS, "variant", "auroc"),
    "selection": ("preset", "task", "variant", "seed", *SELECTION_RULES),
}

Row = dict[str, Any]


def export_results(
    results: Sequence[Result], output_directory: Path, keep_existing: bool = False
) -> None:
    """Write digits.csv, multi_source.csv, other.csv and selection.csv to `output_directory`.

    With `keep_existing`, existing rows of runs that are not in `results` are preserved.
    """
    labelled_results = [result for result in results if "accuracy" in result.history[-1]]
    rows = list(_generate_accuracy_rows(labelled_results))
    rows_by_file: dict[str, list[Row]] = {"digits": [], "multi_source": [], "other": []}
    for row in rows:
        is_multi_source = "+" in row["task"]
        is_standard_case = not row["variant"] and (
            is_multi_source or row["task"] in (*ROTATED_TASKS, *DIGIT_TASKS)
        )
        name = ("multi_source" if is_multi_source else "digits") if is_standard_case else "other"
        rows_by_file[name].append(row)
    rows_by_file["multi_source"] += _generate_single_source_rows(labelled_results)
    rows_by_file["selection"] = list(_generate_selection_rows(labelled_results))
    for name, new_rows in rows_by_file.items():
        path, columns = output_directory / f"{name}.csv", _COLUMNS_BY_FILE[name]
        existing_rows = _read_csv(path) if keep_existing else []
        key_columns = [column for column in _KEY_COLUMNS if column in columns]
        row_by_key = {
            tuple(str(row[column]) for column in key_columns): row
            for row in existing_rows + new_rows
        }
        write_csv(path, columns, map(row_by_key.__getitem__, sorted(row_by_key)))


def _read_csv(path: Path) -> list[Row]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return list(csv.DictReader(lines))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _generate_accuracy_rows(results: Sequence[Result]) -> Iterator[Row]:
    """Yield one row per random search and selection rule. A rule selects across all trials."""
    runs_by_search = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.settings.trial):
        settings = result.settings
        key = (
            settings.preset,
            settings.task,
            settings.method,
            settings.seed,
            format_variant(settings),
        )
        runs_by_search[key].append(result)
    for key, runs in sorted(runs_by_search.items()):
        for rule in SELECTION_RULES:
            evaluation = select_evaluation(runs, rule)
            yield (
                dict(zip((*COLUMNS[:4], "variant"), key, strict=True))
                | {"selection": rule}
                | {name: round(evaluation[name], 2) for name in _METRICS if name in evaluation}
            )


def _generate_single_source_rows(results: Sequence[Result]) -> Iterator[Row]:
    """Yield the single-source baselines of each pooled ERM run, as the methods `erm:<source>`."""
    result_by_settings = {result.settings: result for result in results}
    for settings in result_by_settings:
        if (
            settings.method == "erm"
            and "+" in settings.task
            and not (format_variant(settings) or settings.trial)
        ):
            for task in list_single_source_tasks(settings.task):
                baseline = result_by_settings.get(dataclasses.replace(settings, task=task))
                for row in _generate_accuracy_rows([baseline] if baseline else []):
                    yield row | {"task": settings.task, "method": f"erm:{task.split('-')[-2]}"}


def _generate_selection_rows(results: Sequence[Result]) -> Iterator[Row]:
    """Yield each rule's accuracy over the checkpoints of all of a task's candidate runs."""
    result_by_settings = {result.settings: result for result in results}
    for seed in {
        result.settings.seed for result in results if result.settings.method == "recommended"
    }:
        for _, _, cases in iterate_selection_groups(seed):
            if all(case in result_by_settings for case in cases):
                runs = [result_by_settings[case] for case in cases]
                row = {"preset": cases[0].preset, "task": cases[0].task, "seed": seed}
                yield (
                    row
                    | {"variant": format_variant(cases[0])}
                    | {
                        rule: round(select_evaluation(runs, rule)["accuracy"], 2)
                        for rule in SELECTION_RULES
                    }
                )


class Records:
    """The accuracies in a directory of CSV files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._accuracies = collections.defaultdict[tuple[str, ...], dict[int, float]](dict)
        for name in ("digits", "multi_source", "other"):
            for row in self.read_rows(name):
                key = row["preset"], row["task"], row["method"], row.get("variant", "")
                for column in filter(row.get, _METRICS):
                    value_by_seed = self._accuracies[*key, row["selection"], column]
                    value_by_seed[int(row["seed"])] = float(row[column])

    def read_rows(self, name: str) -> list[dict[str, str]]:
        return _read_csv(self._directory / f"{name}.csv")

    def get_accuracies(
        self, key: Settings | tuple[str, ...], rule: str = "last", column: str = "accuracy"
    ) -> list[float]:
        """Return one accuracy per seed. A tuple `key` is (preset, task, method, variant)."""
        return list(self.get_by_seed(key, rule, column).values())

    def get_by_seed(
        self, key: Settings | tuple[str, ...], rule: str = "last", column: str = "accuracy"
    ) -> dict[int, float]:
        if isinstance(key, Settings):
            key = key.preset, key.task, key.method, format_variant(key)
        return self._accuracies.get((*key, rule, column), {})

    def compute_mean(
        self,
        cases: Iterable[Settings | tuple[str, ...]],
        rule: str = "last",
        column: str = "accuracy",
    ) -> float | None:
        """Average over seeds and then over `cases`. Return None unless every case has a result."""
        accuracies = [self.get_accuracies(case, rule, column) for case in cases]
        return (
            statistics.mean(map(statistics.mean, accuracies))
            if accuracies and all(accuracies)
            else None
        )
