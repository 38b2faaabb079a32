"""Minimum class confusion (Jin et al. 2020)."""

from ... import validation
from ...functional import class_confusion
from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .softmax import SoftmaxRegularizer


@register_regularizer("mcc")
class MinimumClassConfusion(SoftmaxRegularizer):
    """Penalizes target predictions that divide their probability between classes.

    Reads `target_logits`, `(batch_size, num_classes)`.

    Args:
        weight: The factor of `functional.class_confusion`.
        temperature: The divisor of the logits.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(self, weight: float = 1.0, *, temperature: float = 2.5) -> None:
        super().__init__(weight)
        self.temperature = validation.validate_positive("temperature", temperature)

    def compute(self, batch: Representations) -> Term:
        confusion = class_confusion(batch.get_class_scores("target_logits"), self.temperature)
        return self.weight * confusion, {"class_confusion": confusion}

    def extra_repr(self) -> str:
        return f"weight={self.weight}, temperature={self.temperature}"
