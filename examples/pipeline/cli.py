"""Reproduce the papers, or train on any task."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .data.domain import DataError
from .data.tasks import load_task
from .execution.launch import ExecutionOptions, launch_runs
from .execution.run_directory import RunDirectory
from .experiments import discriminators
from .experiments.methods import METHODS_WITHOUT_SEARCH, list_methods
from .experiments.studies import STUDIES
from .reporting import paper_tables, report
from .reporting.records import Records, write_csv
from .settings import OVERRIDABLE_FIELDS, PRESETS, Settings, make_settings, parse_override

_REPOSITORY_ROOT = Path(__file__).parents[2]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _build_parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (DataError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to resume.")


def _reproduce_study(arguments: argparse.Namespace) -> None:
    cases = STUDIES[arguments.study](arguments.preset, arguments.seeds)
    cases = [
        case
        for case in cases
        if case.task in (arguments.tasks or [case.task])
        and case.method in (arguments.methods or [case.method])
    ]
    cases = _apply_overrides_and_trials(cases, arguments)
    records = _execute_and_report(cases, arguments, skip_missing=True)
    if records is None:
        return
    is_full_study = not (arguments.tasks or arguments.methods)
    if arguments.study == "park-lee" and is_full_study and not records.read_rows("discriminators"):
        _compare_discriminators(arguments)
    print(report.render_tables(records, arguments.preset, report.STUDY_TABLES[arguments.study]))
    if arguments.set:
        print(f"\nWith the --set overrides:\n\n{paper_tables.render_run_list(records, cases)}")


def _train_tasks(arguments: argparse.Namespace) -> None:
    if not arguments.tasks:
        raise ValueError("Expected --tasks. For your own image directories, use `uda fit`.")
    cases = [
        make_settings(arguments.preset, task, method, seed)
        for seed in arguments.seeds
        for task in arguments.tasks
        for method in arguments.methods or ["erm", "recommended"]
    ]
    cases = _apply_overrides_and_trials(cases, arguments)
    if records := _execute_and_report(cases, arguments, skip_missing=False):
        print(paper_tables.render_run_list(records, cases))


def _apply_overrides_and_trials(
    cases: Sequence[Settings], arguments: argparse.Namespace
) -> list[Settings]:
    overrides = dict(map(parse_override, arguments.set))
    return [
        case.derive_trial(trial, **overrides)
        for trial in range(arguments.trials + 1)
        for case in cases
        if trial == 0 or case.method not in METHODS_WITHOUT_SEARCH
    ]


def _execute_and_report(
    cases: Sequence[Settings], arguments: argparse.Namespace, skip_missing: bool
) -> Records | None:
    """Execute `cases` and write the report. Return its records on rank 0, and None elsewhere."""
    missing_tasks = set()
    pending_cases = [case for case in cases if not RunDirectory(arguments.runs, case).is_complete]
    # Load each dataset once here, so that workers never download or extract it concurrently.
    for case in {(case.task, case.network, case.frozen): case for case in pending_cases}.values():
        try:
            if case.task not in missing_tasks:
                load_task(case, arguments.data)
        except DataError as error:
            if not skip_missing:
                raise
            missing_tasks.add(case.task)
            print(f"{case.task} is not run. {error}", file=sys.stderr)
    if not (cases := [case for case in cases if case.task not in missing_tasks]):
        raise ValueError(
            f"Expected at least one selected run with data under {arguments.data}, got 0."
        )
    options = ExecutionOptions(
        data_root=arguments.data,
        runs_root=arguments.runs,
        worker_count=arguments.workers,
        runs_per_worker=arguments.together,
        compile_step=arguments.fuse,
    )
    launch_runs(cases, options)
    return _write_report(arguments) if os.environ.get("RANK", "0") == "0" else None


def _get_output_directory(arguments: argparse.Namespace) -> Path:
    return arguments.out or arguments.runs / "report"


def _write_report(arguments: argparse.Namespace) -> Records:
    output_directory = _get_output_directory(arguments)
    records = report.write_report(arguments.runs, arguments.data, output_directory, arguments.keep)
    print(f"Wrote the CSV files and figures to {output_directory}", file=sys.stderr)
    return records


def _print_report(arguments: argparse.Namespace) -> None:
    print(report.render_tables(_write_report(arguments), arguments.preset, list(report.TABLES)))


def _compare_discriminators(arguments: argparse.Namespace) -> None:
    rows = discriminators.compare_discriminators(arguments.data, (2, 4, 8, 16), arguments.seeds)
    write_csv(_get_output_directory(arguments) / "discriminators.csv", discriminators.COLUMNS, rows)


def _update_docs(_: argparse.Namespace) -> None:
    records = Records(_REPOSITORY_ROOT / "examples" / "results")
    for page in (_REPOSITORY_ROOT / "README.md", *(_REPOSITORY_ROOT / "docs").rglob("*.md")):
        page.write_text(report.render_page(page, records), encoding="utf-8")


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--preset", choices=PRESETS, default="cpu")
    common.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    common.add_argument("--data", type=Path, default=Path("data"))
    common.add_argument("--runs", type=Path, default=Path("runs"))
    common.add_argument(
        "--out", type=Path, help="directory for CSV files and figures (default: RUNS/report)"
    )
    common.add_argument(
        "--keep", action="store_true", help="keep the rows of other runs in OUT's CSV files"
    )

    execution = argparse.ArgumentParser(add_help=False, parents=[common])
    execution.add_argument("--tasks", nargs="+", help="such as usps-mnist or rotated-0+15-45")
    execution.add_argument("--methods", nargs="+", choices=list_methods())
    execution.add_argument(
        "--trials", type=_parse_positive_int, default=0, help="random-search trials to add"
    )
    field_names = ", ".join(OVERRIDABLE_FIELDS)
    execution.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help=field_names)
    execution.add_argument(
        "--workers", type=_parse_positive_int, default=1, help="number of worker processes"
    )
    execution.add_argument(
        "--together", type=_parse_positive_int, default=1, help="runs interleaved per GPU worker"
    )
    execution.add_argument("--fuse", action="store_true", help="compile the training step on a GPU")

    parser = argparse.ArgumentParser("python -m examples.pipeline", description=__doc__)
    commands = parser.add_subparsers(required=True)
    reproduce = commands.add_parser("reproduce", parents=[execution], help="run a study")
    reproduce.add_argument("study", choices=STUDIES)
    reproduce.set_defaults(command=_reproduce_study)
    train = commands.add_parser("train", parents=[execution], help="train on named tasks")
    train.set_defaults(command=_train_tasks)
    for name, command, help_text in (
        ("report", _print_report, "print every table of the stored runs"),
        (
            "discriminators",
            _compare_discriminators,
            "compare one discriminator with N separate ones",
        ),
    ):
        commands.add_parser(name, parents=[common], help=help_text).set_defaults(command=command)
    docs = commands.add_parser("docs", help="regenerate the docs' tables from examples/results")
    docs.set_defaults(command=_update_docs)
    return parser
