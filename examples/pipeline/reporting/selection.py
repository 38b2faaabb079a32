"""Checkpoint selection within one run, or across the trials of a random search."""

from collections.abc import Sequence

from ..execution.run_directory import Evaluation, Result

SELECTION_RULES = ("last", "label-free", "oracle")


def select_evaluation(runs: Sequence[Result], rule: str) -> Evaluation:
    """Return the evaluation that `rule` selects.

    `last` is the final evaluation of `runs[0]`. `oracle` uses the target labels, as the papers do.
    """
    if rule == "last":
        return runs[0].history[-1]
    metric = {"label-free": "score", "oracle": "oracle"}[rule]
    return max(
        (evaluation for run in runs for evaluation in run.history),
        key=lambda evaluation: evaluation[metric],
    )
