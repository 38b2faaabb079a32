"""The label-free score that the trainer integrations log."""

import warnings
from collections.abc import Iterable
from typing import Any

import uda_regularizers as udar

SCORE_KEY = "uda/score"


def compute_score(uda: udar.Adapter, validation_batches: Iterable[Any]) -> float:
    """Return this rank's score. One that cannot be computed is the worst, so training goes on."""
    try:
        return uda.diagnose(validation_batches).score
    except Exception as error:  # The user's transform and model may raise anything.
        warnings.warn(f"{SCORE_KEY} is -inf, as uda.diagnose failed: {error}", stacklevel=2)
        return -float("inf")
