"""Penalize the relative difference between source and target feature variance."""

from ...functional import spread_gap
from ...representations import Representations
from ..base import Regularizer, Term
from ..registry import register_regularizer


@register_regularizer("spread")
class SpreadMatching(Regularizer):
    """Penalizes the relative difference between source and target feature variance.

    Reads both domains' features, `(batch_size, num_features)`. Under `forward="joint"`, batch norm
    fixes the variance of the joint batch, so the task loss can enlarge the source's features by
    shrinking the target's. This term removes that incentive.

    Args:
        weight: The factor of the square of `functional.spread_gap`.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(weight)

    def compute(self, batch: Representations) -> Term:
        gap = spread_gap(*batch.features())
        return self.weight * gap.square(), {"spread_gap": gap}
