"""The papers' tables, with measured and published accuracies.

The docstring of each `render_*_table` function is printed as the table's caption.
"""

from collections.abc import Sequence

from ..experiments import studies
from ..experiments.studies import DIGIT_TASKS, ROTATED_TASKS, VISDA_TASK
from ..settings import Settings, format_variant, make_settings
from . import published
from .markdown import format_mean_with_error, format_measured_table, format_number, format_table
from .records import Records
from .selection import SELECTION_RULES

_PAPER_RULES = ("last", "oracle")
_METHODS = (*published.ACCURACY, "recommended")
_TASKS_BY_COLUMN: dict[str, Sequence[str]] = {
    **{f"{task.rpartition('-')[2]}°": [task] for task in ROTATED_TASKS},
    "Rotated mean": ROTATED_TASKS,
    **{name: [task] for name, task in zip(("M → U", "U → M", "S → M"), DIGIT_TASKS, strict=True)},
    "Digits mean": DIGIT_TASKS,
}


def _format_measured_and_published(
    records: Records, preset: str, method: str, tasks: Sequence[str]
) -> str:
    cases = [make_settings(preset, task, method) for task in tasks]
    if len(cases) == 1:
        measured = format_mean_with_error(records.get_accuracies(cases[0], "oracle"))
    else:
        measured = format_number(records.compute_mean(cases, "oracle"))
    published_by_task = published.ACCURACY.get(method)
    if not (measured and published_by_task):
        return measured
    return f"{measured} ({sum(published_by_task[task] for task in tasks) / len(tasks):.1f})"


def render_digits_table(records: Records, preset: str) -> str:
    """Tables 1 and 2. Oracle selection; the published figure is in brackets."""

    def format_cell(method: str, tasks: Sequence[str]) -> str:
        return _format_measured_and_published(records, preset, method, tasks)

    rows = [
        [method, *(format_cell(method, tasks) for tasks in _TASKS_BY_COLUMN.values())]
        for method in _METHODS
    ]
    return format_measured_table(["Oracle (published)", *_TASKS_BY_COLUMN], rows)


def render_narrow_table(records: Records, preset: str) -> str:
    """The narrow network."""
    return render_run_list(records, studies.build_narrow_study(preset, [0]), _PAPER_RULES)


def render_released_table(records: Records, preset: str) -> str:
    """RotatedMNIST with the settings that the released registry applies."""
    return render_run_list(records, studies.build_released_study(preset, [0]), _PAPER_RULES)


def render_controlled_table(records: Records, preset: str) -> str:
    """KL, KL-GP and KL-CL at 60 degrees, with each seed's difference from KL."""
    cases, rows = studies.build_controlled_study(preset, [0]), []
    for name, case in zip(studies.CONTROLLED_ARMS, cases, strict=True):
        cells = [name]
        for rule in _PAPER_RULES:
            baseline, accuracies = (records.get_by_seed(item, rule) for item in (cases[0], case))
            differences = [accuracies[x] - baseline[x] for x in accuracies.keys() & baseline.keys()]
            cells.append(", ".join(f"{accuracies[seed]:.1f}" for seed in sorted(accuracies)))
            cells.append("" if case == cases[0] else format_mean_with_error(differences, "+"))
        rows.append(cells)
    header = ["Last step, by seed", "Paired gain", "Oracle, by seed", "Paired gain"]
    return format_table(["Method", *header], rows)


def render_selection_rules_table(records: Records, preset: str) -> str:
    """The last step beside the papers' oracle selection."""
    columns = {name: _TASKS_BY_COLUMN[name] for name in ("45°", "Rotated mean", "M → U", "U → M")}

    def format_cell(method: str, tasks: Sequence[str]) -> str:
        cases = [make_settings(preset, task, method) for task in tasks]
        means = [records.compute_mean(cases, rule) for rule in _PAPER_RULES]
        return format_number(None) if None in means else " / ".join(map(format_number, means))

    rows = [
        [method, *(format_cell(method, tasks) for tasks in columns.values())] for method in _METHODS
    ]
    return format_measured_table([" / ".join(_PAPER_RULES), *columns], rows)


def render_penalty_weights_table(records: Records, preset: str) -> str:
    """Table 3. Oracle selection; the published figure is in brackets."""

    def format_cell(task: str, weight: float, published_accuracy: float) -> str:
        overrides = {"penalty_weight": weight} if weight else {}
        case = make_settings(preset, task, "kl-gp" if weight else "kl", 0, 0, **overrides)
        measured = format_mean_with_error(records.get_accuracies(case, "oracle"))
        return measured and f"{measured} ({published_accuracy})"

    ablation = published.PENALTY_ABLATION
    rows = [
        [task, *(format_cell(task, *item) for item in row.items())]
        for task, row in ablation.items()
    ]
    header = [f"λ₁ = {weight:g}" for weight in ablation[ROTATED_TASKS[3]]]
    return format_measured_table(["Oracle (published)", *header], rows)


def render_visda_table(records: Records, preset: str) -> str:
    """Table 4. Oracle selection; the published figure is in brackets."""
    methods = [method for method, row in published.ACCURACY.items() if VISDA_TASK in row]
    cells = [
        _format_measured_and_published(records, preset, method, [VISDA_TASK]) for method in methods
    ]
    return format_measured_table(["Oracle (published)", *methods], [["Synthetic → real", *cells]])


def render_run_list(
    records: Records, cases: Sequence[Settings], rules: Sequence[str] = SELECTION_RULES
) -> str:
    """Return a table with one row per case that has a result, labelled by its overrides."""
    keys = dict.fromkeys(
        (case.preset, case.task, case.method, format_variant(case)) for case in cases
    )
    rows = [
        [
            *key[1:],
            str(len(records.get_accuracies(key))),
            *(format_mean_with_error(records.get_accuracies(key, rule)) for rule in rules),
        ]
        for key in sorted(keys)
        if records.get_accuracies(key)
    ]
    return format_table(["Task", "Method", "Changes to the preset", "Seeds", *rules], rows)


def render_penalty_conditions_table(records: Records, preset: str) -> str:
    """The penalty by weight, scope, precision and run length."""
    return render_run_list(
        records, studies.build_penalty_conditions_study(preset, [0]), _PAPER_RULES
    )


def render_headline_table(records: Records, preset: str) -> str:
    """KL and MIAN beside source only."""
    return render_run_list(records, studies.build_headline_study(preset, [0]), _PAPER_RULES)


def render_hard_angles_table(records: Records, preset: str) -> str:
    """KL at 60 degrees, by network."""
    return render_run_list(records, studies.build_hard_angles_study(preset, [0]), _PAPER_RULES)


def render_multi_source_table(records: Records, preset: str) -> str:
    """MIAN and its baselines at the last step. The best single source is an oracle's choice."""
    tasks = dict.fromkeys(
        case.task for case in studies.build_park_lee_study(preset, [0]) if "+" in case.task
    )
    rows = []
    for task in tasks:
        sources = task.split("-")[-2].split("+")
        single_source = [
            records.get_accuracies((preset, task, f"erm:{source}", "")) for source in sources
        ]
        best_single_source = (
            max(single_source, key=lambda accuracies: sum(accuracies) / len(accuracies))
            if all(single_source)
            else []
        )
        multi_source = [
            records.get_accuracies((preset, task, method, ""))
            for method in studies.MULTI_SOURCE_METHODS
        ]
        rows.append([task, *map(format_mean_with_error, (best_single_source, *multi_source))])
    header = ["Best single source (oracle)", "Pooled sources", "Pooled DANN", "MIAN", "MIAN-γ"]
    return format_table(["Last step", *header], rows)


def render_discriminators_table(records: Records, preset: str) -> str:
    """One discriminator with N + 1 outputs against N separate ones."""
    rows = records.read_rows("discriminators")
    header = ["Sources", "Time", "Parameters", "Gradient variance", "Variance over mean square"]
    return format_table(header, [list(row.values()) for row in rows])
