"""`uda-domainbed train | sweep | collect_results`, with the upstream scripts' flags."""

import argparse
import json
import sys
from collections.abc import Sequence
from unittest import mock

from . import MissingDomainBedError, register
from .arguments import add_adaptation_flags, validate_arguments
from .scripts import run_upstream_script


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("uda-domainbed", description=__doc__)
    parser.add_argument("script", choices=["train", "sweep", "collect_results"])
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed to the upstream script")
    arguments = parser.parse_args(argv)
    try:
        register()
    except MissingDomainBedError as error:
        sys.exit(f"uda-domainbed: {error}")
    from .sweep import run_sweep

    scripts = {"train": run_training, "sweep": run_sweep, "collect_results": collect_results}
    scripts[arguments.script](arguments.flags)


def run_training(flags: list[str]) -> None:
    from .algorithms import get_regularizer_names

    parser = argparse.ArgumentParser("uda-domainbed train", add_help=False)
    add_adaptation_flags(parser)
    parser.add_argument("--dataset", default="RotatedMNIST")
    parser.add_argument("--algorithm", default="ERM")
    arguments, _ = parser.parse_known_args(flags)
    validate_arguments(parser, arguments, [arguments.dataset], [arguments.algorithm])
    if arguments.steps and get_regularizer_names(arguments.algorithm):
        # An algorithm is not given the run's length, which its schedules need.
        hparams = {"total_steps": arguments.steps} | json.loads(arguments.hparams or "{}")
        flags = [*flags, "--hparams", json.dumps(hparams)]
    run_upstream_script("train", flags)


def collect_results(flags: list[str]) -> None:
    from domainbed.lib import reporting

    parser = argparse.ArgumentParser("uda-domainbed collect_results")
    parser.add_argument("--input_dir", required=True)
    parser.add_argument("--task", help="select only runs with this task")
    parser.add_argument(
        "--uda_holdout_fraction", type=float, help="select only runs with this fraction"
    )
    arguments, other_flags = parser.parse_known_args(flags)
    try:
        records = reporting.load_records(arguments.input_dir)
    except OSError as error:
        parser.error(str(error))
    for key in ("task", "uda_holdout_fraction"):
        values = records.select(f"args.{key}").unique()
        if getattr(arguments, key) is not None:
            records = records.filter_equals(f"args.{key}", getattr(arguments, key))
        elif len(values) > 1:
            parser.error(f"these runs differ in {key}, {list(values)}. Choose one with --{key}.")
    if not len(records):
        parser.error(f"no matching runs in --input_dir {arguments.input_dir}.")
    register(records.select("args.dataset").unique())
    with mock.patch.object(reporting, "load_records", return_value=records):
        run_upstream_script("collect_results", ["--input_dir", arguments.input_dir, *other_flags])
