"""DomainBed's sweep, whose subprocesses call `register` and receive the holdout fraction."""

import argparse
import collections
import shlex
import sys
from pathlib import Path
from typing import Any

from domainbed import algorithms, command_launchers, datasets
from domainbed.scripts import sweep as upstream

from .arguments import add_adaptation_flags, validate_arguments


class Job(upstream.Job):
    def __init__(self, train_args: dict[str, Any], sweep_output_dir: str) -> None:
        super().__init__(train_args, sweep_output_dir)
        flags = self.command_str.partition("domainbed.scripts.train")[2]  # type: ignore[has-type]
        self.command_str = shlex.join([sys.executable, "-m", __package__, "train"]) + flags


def run_sweep(flags: list[str]) -> None:
    parser = _build_parser()
    arguments = parser.parse_args(flags)
    validate_arguments(parser, arguments, arguments.datasets, arguments.algorithms)
    all_jobs = [Job(run, arguments.output_dir) for run in _list_runs(arguments)]
    if not all_jobs:
        parser.error("these flags select no run. Check --test_envs, --n_hparams and --n_trials.")
    print(*all_jobs, dict(collections.Counter(job.state for job in all_jobs)), sep="\n")
    is_launch = arguments.command == "launch"
    jobs = [
        job for job in all_jobs if job.state == (Job.NOT_LAUNCHED if is_launch else Job.INCOMPLETE)
    ]
    print(f"About to {'launch' if is_launch else 'delete'} {len(jobs)} jobs.")
    if not arguments.skip_confirmation:
        upstream.ask_for_confirmation()
    if not is_launch:
        return Job.delete(jobs)
    Job.launch(jobs, command_launchers.REGISTRY[arguments.command_launcher])
    if arguments.command_launcher in ("local", "multi_gpu"):
        failed_directories = [
            job.output_dir for job in jobs if not Path(job.output_dir, "done").exists()
        ]
        if failed_directories:
            sys.exit(
                f"uda-domainbed: {len(failed_directories)} jobs failed. "
                f"See err.txt in {failed_directories}."
            )


def _list_runs(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    runs = []
    for dataset in arguments.datasets:
        runs += upstream.make_args_list(
            n_trials=arguments.n_trials,
            dataset_names=[dataset],
            algorithms=arguments.algorithms,
            n_hparams_from=arguments.n_hparams_from,
            n_hparams=arguments.n_hparams,
            steps=arguments.steps,
            data_dir=arguments.data_dir,
            task=arguments.task,
            holdout_fraction=arguments.holdout_fraction,
            single_test_envs=arguments.single_test_envs or datasets.num_environments(dataset) < 3,
            hparams=arguments.hparams,
        )

    def is_selected(run: dict[str, Any]) -> bool:
        test_envs = arguments.test_envs or ([1] if ":" in run["dataset"] else run["test_envs"])
        return bool(set(test_envs) & set(run["test_envs"]))

    # Omitted when 0, so that such runs keep the directories that the upstream sweep gives them.
    extra_flags = {
        key: getattr(arguments, key) for key in ("uda_holdout_fraction", "checkpoint_freq")
    }
    return [
        run | {key: value for key, value in extra_flags.items() if value}
        for run in runs
        if is_selected(run)
    ]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("uda-domainbed sweep", description=__doc__)
    parser.add_argument("command", choices=["launch", "delete_incomplete"])
    add_adaptation_flags(parser)
    for flag, names in (("datasets", upstream.DATASETS), ("algorithms", algorithms.ALGORITHMS)):
        parser.add_argument(f"--{flag}", nargs="+", default=names)
    for flag in ("output_dir", "data_dir"):
        parser.add_argument(f"--{flag}", required=True)
    for flag, default in (("n_hparams_from", 0), ("n_hparams", 20), ("seed", 0), ("n_trials", 3)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    for flag in ("single_test_envs", "skip_confirmation"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--command_launcher", choices=command_launchers.REGISTRY, required=True)
    parser.add_argument("--holdout_fraction", type=float, default=0.2)
    parser.add_argument("--checkpoint_freq", type=int)
    parser.add_argument("--test_envs", type=int, nargs="+", help="only runs that test on these")
    return parser
