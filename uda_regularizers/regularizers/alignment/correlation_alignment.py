"""Deep CORAL (Sun and Saenko 2016)."""

from ...functional import moment_distance
from ...representations import Representations
from ..base import Regularizer, Term
from ..registry import register_regularizer


@register_regularizer("coral")
class CorrelationAlignment(Regularizer):
    """Minimizes the distance between the means and covariances of the two domains.

    Reads both domains' features, `(batch_size, num_features)`.

    Args:
        weight: The factor of `functional.moment_distance`.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(weight)

    def compute(self, batch: Representations) -> Term:
        distance = moment_distance(*batch.features())
        return self.weight * distance, {"coral": distance}
