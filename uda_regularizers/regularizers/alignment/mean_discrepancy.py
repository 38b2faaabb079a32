"""MMD with Gaussian kernels (Li et al. 2018)."""

from ...functional import mean_discrepancy
from ...representations import Representations
from ..base import Regularizer, Term
from ..registry import register_regularizer


@register_regularizer("mmd")
class MaximumMeanDiscrepancy(Regularizer):
    """Minimizes the squared MMD between the two domains.

    Reads both domains' features, `(batch_size, num_features)`.

    Args:
        weight: The factor of `functional.mean_discrepancy`.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(weight)

    def compute(self, batch: Representations) -> Term:
        discrepancy = mean_discrepancy(*batch.features())
        return self.weight * discrepancy, {"mmd": discrepancy}
