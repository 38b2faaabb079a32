"""The README's headlines, from the same CSV files as the results page."""

import statistics

from ..experiments import evaluation, studies
from .markdown import format_number, format_table
from .records import Records

_SUITE_TITLES = {
    ("HAR", True): "Activity recognition across people, from scratch",
    ("Office-Caltech, hidden layer", True): "Office-Caltech-10, frozen ResNet-18 features",
    ("Office-Caltech, ViT-Ti", False): "Office-Caltech-10, a fine-tuned ViT",
}
_HEADLINE_TITLES = {
    "rotated-0-45": ("RotatedMNIST, 0° to 45°", "`KLAlignment`"),
    "usps-mnist": ("USPS to MNIST", "`KLAlignment`"),
    "rotated-0+15+30-60": ("RotatedMNIST, three sources to 60°", "`InformationDiscriminator`"),
}


def render_readme_table(records: Records, preset: str) -> str:
    """The README's headlines."""
    rows: list[tuple[str, list[float | None], str]] = []
    for suite in evaluation.SUITES:
        if title := _SUITE_TITLES.get((suite.name, suite.is_held_out)):
            means = [
                records.compute_mean(suite.build_cases(evaluation.EQUAL_CLASSES, method, [0]))
                for method in ("erm", "recommended")
            ]
            rows.append((title, means, "the default"))
    means = [_compute_task_mean(records, "multilabel", x) for x in ("source", "recommended")]
    rows.append(("Multi-label attributes of digits, macro-F1", means, "the default"))
    for task, (title, regularizer) in _HEADLINE_TITLES.items():
        adapted, plain = (x for x in studies.build_headline_study(preset, [0]) if x.task == task)
        rows.append((title, [records.compute_mean([x]) for x in (plain, adapted)], regularizer))
    return format_table(
        ["Target accuracy", "Source only", "Adapted", "With"],
        [[title, *map(format_number, means), method] for title, means, method in rows],
    )


def _compute_task_mean(records: Records, suite: str, method: str) -> float | None:
    rows = [x for x in records.read_rows("tasks") if (x["suite"], x["method"]) == (suite, method)]
    return statistics.mean(float(row["value"]) for row in rows) if rows else None
