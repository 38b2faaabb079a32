"""Information maximization (Bridle et al. 1991; Liang et al. 2020)."""

from ...functional import prediction_information
from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .softmax import SoftmaxRegularizer


@register_regularizer("im")
class InformationMaximization(SoftmaxRegularizer):
    """Rewards target predictions that are confident and uniformly distributed over the classes.

    Reads `target_logits`, `(batch_size, num_classes)`.

    Args:
        weight: The factor of the negative `functional.prediction_information`.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(weight)

    def compute(self, batch: Representations) -> Term:
        information = prediction_information(batch.get_class_scores("target_logits"))
        return -self.weight * information, {"prediction_information": information}
