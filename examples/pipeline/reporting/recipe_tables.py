"""The tables that evaluate the recommended recipe, at the last step.

The docstring of each `render_*_table` function is printed as the table's caption.
"""

import statistics
from collections.abc import Sequence

from ..experiments import evaluation, studies
from ..experiments.evaluation import CLASS_SITUATIONS, EQUAL_CLASSES, SUITES, UNKNOWN_CLASSES, Suite
from ..settings import format_variant
from .markdown import format_mean_with_error, format_number, format_table
from .records import Records
from .selection import SELECTION_RULES

_BASELINE_NAMES = {"mcc": "MCC", "kl": "KL", "kl-default": "KL", "dann": "DANN", "im": "IM"}
_STREAM_SITUATIONS = [name for name in evaluation.SITUATIONS if name not in CLASS_SITUATIONS]


def _format_suite(suite: Suite) -> str:
    return f"{suite.name} (held out)" if suite.is_held_out else suite.name


def _format_gains(records: Records, suite: Suite, situation: str, column: str = "accuracy") -> str:
    """Format the mean gain over the pairs, and the worst pair's if that loses more than 1 point."""
    means = [
        [
            records.compute_mean([case], column=column)
            for case in suite.build_cases(situation, method, [0])
        ]
        for method in ("recommended", "erm")
    ]
    gains = [
        adapted - plain
        for adapted, plain in zip(*means, strict=True)
        if adapted is not None and plain is not None
    ]
    if situation not in suite.situations or len(gains) < len(means[0]):
        return ""
    has_harmed_pair = len(gains) > 1 and min(gains) < -1
    return f"{statistics.mean(gains):+.1f}" + f" ({min(gains):+.1f})" * has_harmed_pair


def render_gains_table(records: Records, _preset: str) -> str:
    """The default's gain over source only. In brackets: a worst pair that loses over 1 point."""
    situations = CLASS_SITUATIONS
    rows = [
        [
            _format_suite(suite),
            *(_format_gains(records, suite, situation) for situation in situations),
            _format_gains(records, suite, UNKNOWN_CLASSES, "auroc"),
        ]
        for suite in SUITES
    ]
    return format_table(["Data and model", *situations, "Their AUROC"], rows)


def _compute_method_means(records: Records, suite: Suite) -> dict[str, float | None]:
    """Return each method's accuracy with equal classes, in its best forward mode."""
    means: dict[str, float | None] = {}
    for method, mode in [("erm", None), *suite.list_baselines(), ("recommended", None)]:
        name = {"erm": "Source only", "recommended": "Default", **_BASELINE_NAMES}[method]
        mean = records.compute_mean(suite.build_cases(EQUAL_CLASSES, method, [0], mode))
        means[name] = max(filter(None, (mean, means.get(name))), default=None)
    return means


def render_methods_table(records: Records, _preset: str) -> str:
    """Accuracy with equal classes. Target labels chose each single method's forward mode."""
    columns = ["Source only", *dict.fromkeys(_BASELINE_NAMES.values()), "Default"]

    def format_row(label: str, results: Sequence[dict[str, float | None]]) -> list[str]:
        cells = [[mean for means in results if (mean := means.get(name))] for name in columns]
        return [
            label,
            *(
                f"{statistics.mean(cell):.1f}" if len(cell) == len(results) else ""
                for cell in cells
            ),
        ]

    rows = []
    for group in evaluation.GROUPS:
        suites = [suite for suite in SUITES if suite.group == group and suite.baselines]
        results = [_compute_method_means(records, suite) for suite in suites]
        rows += [
            format_row(_format_suite(suite), [means])
            for suite, means in zip(suites, results, strict=True)
        ]
        rows.append(format_row(f"**{group}**", results))
    return format_table(["Data and model", *columns], rows)


def render_streams_table(records: Records, _preset: str) -> str:
    """The default's accuracy on each first pair, by how the target is read."""
    situations = [EQUAL_CLASSES, *_STREAM_SITUATIONS]
    rows = [
        [
            _format_suite(suite),
            *(
                format_mean_with_error(
                    records.get_accuracies(suite.build_cases(name, "recommended", [0])[0])
                )
                for name in situations
            ),
        ]
        for suite in SUITES
        if set(situations) <= set(suite.situations)
    ]
    return format_table(["Data and model", "Random batches", *_STREAM_SITUATIONS], rows)


def render_selection_table(records: Records, _preset: str) -> str:
    """Choosing among the checkpoints of source only, the default and single methods."""
    row_by_key = {
        (row["task"], row["variant"], row["seed"]): row for row in records.read_rows("selection")
    }
    groups: dict[tuple[bool, str], list[dict[str, str]]] = {}
    for suite, situation, (case, *_) in evaluation.iterate_selection_groups(0):
        if row := row_by_key.get((case.task, format_variant(case), "0")):
            kind = "the source's" if situation in (EQUAL_CLASSES, evaluation.NO_SHIFT) else "other"
            for name in (kind, "all"):
                groups.setdefault((suite.is_held_out, name), []).append(row)
    rows = [
        [
            "held out" if is_held_out else "development",
            kind,
            str(len(group)),
            *(
                format_number(statistics.mean(float(row[rule]) for row in group))
                for rule in SELECTION_RULES
            ),
        ]
        for (is_held_out, kind), group in sorted(groups.items())
    ]
    return format_table(["Data", "Target classes", "Tasks", *SELECTION_RULES], rows)


def render_estimators_table(records: Records, preset: str) -> str:
    """The KL estimators on frozen ResNet-18 features, as means over Office-31's pairs."""
    cases = studies.build_estimator_study(preset, [0])
    names = {"erm": "Source only", "kl": "plain", "kl-default": "skewed"}
    means = [records.compute_mean(case for case in cases if case.method == name) for name in names]
    return format_table(list(names.values()), [list(map(format_number, means))])


def render_office_31_table(records: Records, preset: str) -> str:
    """Office-31, with ResNet-50 fine-tuned at 224 px."""
    cases = studies.build_office_31_study(preset, [0])
    rows = []
    for method in dict.fromkeys(case.method for case in cases):
        runs = [case for case in cases if case.method == method]
        cells = [format_mean_with_error(records.get_accuracies(case)) for case in runs]
        rows.append([method, *cells, format_number(records.compute_mean(runs))])
    return format_table(["Method", *dict.fromkeys(case.task for case in cases), "Mean"], rows)


def render_batch_norm_table(records: Records, preset: str) -> str:
    """Target accuracy by forward mode and by the target's classes."""
    rows = []
    for label, method, overrides in studies.BATCH_NORM_ROWS:
        cells = [
            studies.build_batch_norm_cell(preset, [0], method, overrides | condition)
            for condition in studies.TARGET_CONDITIONS.values()
        ]
        rows.append([label, *(format_number(records.compute_mean(cell)) for cell in cells)])
    return format_table(["Method and mode", *studies.TARGET_CONDITIONS], rows)


def render_batch_norm_fine_tuning_table(records: Records, preset: str) -> str:
    """ResNet-18, end to end, by the statistics of the target's pass."""
    cases = studies.build_batch_norm_fine_tuning_study(preset, [0])
    accuracies = [format_number(records.compute_mean([case])) for case in cases]
    columns = ["Task", "Source only", "mcc, source", "mcc, target"]
    return format_table(columns, [[cases[0].task, *accuracies]])
