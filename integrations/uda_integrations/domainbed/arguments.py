"""The command-line flags common to `train` and `sweep`, and their validation."""

import argparse
import json
from collections.abc import Sequence

from . import register


def add_adaptation_flags(parser: argparse.ArgumentParser) -> None:
    tasks = ["domain_generalization", "domain_adaptation"]
    parser.add_argument("--task", choices=tasks, default=tasks[0])
    parser.add_argument("--uda_holdout_fraction", type=float, default=0.0)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--hparams")


def validate_arguments(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    dataset_names: Sequence[str],
    algorithm_names: Sequence[str],
) -> None:
    """Register the pairs in `dataset_names`, and call `parser.error` on an invalid argument."""
    from domainbed import algorithms, datasets

    if arguments.task == "domain_adaptation" and not 0 < arguments.uda_holdout_fraction < 1:
        parser.error(
            "domain adaptation needs a split of the target as unlabelled data and a split to test "
            f"on, but the holdout fraction is {arguments.uda_holdout_fraction}. Pass, for example, "
            "--uda_holdout_fraction 0.8."
        )
    try:
        register(dataset_names)
        for name in dataset_names:
            datasets.get_dataset_class(name)
        for name in algorithm_names:
            algorithms.get_algorithm_class(name)
        json.loads(arguments.hparams or "{}")
    except json.JSONDecodeError as error:
        parser.error(f"expected --hparams to be JSON, got {arguments.hparams!r}: {error}")
    except (ValueError, NotImplementedError) as error:
        parser.error(str(error))
