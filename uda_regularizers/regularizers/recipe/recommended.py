"""The recipe behind `regularizers=None`, for every task."""

from typing import Any

import torch
from torch import Tensor

from ...representations import Representations
from ...tasks.task import BINARY, MULTICLASS, REGRESSION, Task
from ..base import ModelInfo, Regularizer, Term
from ..registry import register_regularizer
from .label_rates import LabelRates, measure_source_information, vote_with_neighbours
from .multiclass import MulticlassRecipe
from .regression import SupportAlignment
from .warm_up import WarmUp, reject_graph_capture

_SEGMENTATION_WEIGHT = 0.3
_SEGMENTATION_POSITION_COUNT = 2**14
# The features of a single logit separate too few clusters to resist a wrong rate of positives.
_MAX_BINARY_SHIFT = 0.08
_DESCRIPTIONS = {
    "regression": "Target features outside the source's support are moved into it.",
    "segmentation": "A view with other colours learns each pixel's label, at bounded class rates.",
}
_SIGMOID_DESCRIPTION = "A perturbed view learns its neighbours' labels, at bounded label rates."


@register_regularizer("recommended")
class Recommended(MulticlassRecipe):
    """The default: a source-only warm-up, and then the recipe of the task.

    For a multiclass task, a label-shift test chooses what is safe to adapt. Binary, multi-label and
    segmentation tasks self-train at bounded label rates, and regression aligns the supports of the
    features. The model's outputs are never perturbed.

    Reads both domains' features, `(batch_size, num_features)`, and logits, `(batch_size,
    num_classes)`. Without `attach` the task is multiclass, and it also needs both latents. Without
    a `step` it has no warm-up and no test.

    Args:
        weight: The factor of all terms.
        num_features: The number of features. Only use without `attach` needs it.
        num_classes: The number of classes, likewise.

    Raises:
        ValueError: If an argument is out of range.
    """

    _task = MULTICLASS

    def __init__(
        self,
        weight: float = 1.0,
        *,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight, num_features, num_classes)
        self.rates: LabelRates | None = None
        self.support: SupportAlignment | None = None

    def build(self, model: ModelInfo) -> None:
        super().build(model)
        self.rates, self.support = (
            LabelRates(model.num_classes),
            SupportAlignment(model.num_classes),
        )
        self.set_task(BINARY if model.num_classes == 1 else MULTICLASS)

    def set_task(self, task: Task) -> None:
        self._task, is_segmentation = task, task.name == "segmentation"
        self.max_position_count = (
            _SEGMENTATION_POSITION_COUNT if is_segmentation else Regularizer.max_position_count
        )
        self._set_warm_up(self.warm_up)

    def compute(self, batch: Representations) -> Term:
        if self._task == MULTICLASS:
            return super().compute(batch)
        source_logits = batch.get_matrix("source_logits")
        strength = self._compute_strength(batch, source_logits)
        loss, metrics = self._compute_task_term(batch)
        if self.warm_up.mode == "warm_up":
            reject_graph_capture(source_logits.device)
            self.warm_up.end_when_fitted(
                batch.get_host_step(),
                batch.total_steps,
                lambda: measure_source_information(source_logits, self._task),
            )
            self._reject_binary_label_shift()
            self._set_warm_up(self.warm_up)
        return self.weight * strength * loss, metrics | {"class_aware_strength": strength}

    def describe(self) -> str:
        """Describe what the recipe has chosen. This synchronizes with the device.

        Returns:
            A few lines of text.
        """
        if self._task == MULTICLASS:
            return super().describe()
        if self.warm_up.mode == "warm_up":
            return f"Warm-up of the {self._task.name} recipe: only the source has a loss."
        if self.warm_up.mode == "source_only":
            return "The target seems to have another rate of positives, so nothing adapts."
        description = _DESCRIPTIONS.get(self._task.name, _SIGMOID_DESCRIPTION)
        return f"The {self._task.name} recipe, since step {self.warm_up.end_step}. {description}"

    def migrate_state(self, state: dict[str, Any], prefix: str) -> None:
        """Add the entries that format versions 1 to 3 lack.

        Args:
            state: A stored state, which is modified.
            prefix: That of this module's keys.
        """
        super().migrate_state(state, prefix)
        for name, buffer in self.named_buffers():
            if name.startswith(("rates.", "support.")):
                state.setdefault(prefix + name, torch.zeros_like(buffer))

    def _set_warm_up(self, warm_up: WarmUp) -> None:
        super()._set_warm_up(warm_up)
        self.needs_target_gradient = self._task == MULTICLASS
        if self._task != MULTICLASS:
            self.detaches_features = False
            self.needs_source_statistics = self._task.name != "segmentation"
            self.needs_target_gradient = self._task == REGRESSION and warm_up.mode != "warm_up"

    def _reject_binary_label_shift(self) -> None:
        assert self.rates is not None
        is_starting = self._task == BINARY and self.warm_up.mode == "full"
        if is_starting and self.rates.measure_shift() > _MAX_BINARY_SHIFT:
            self.warm_up.mode = "source_only"

    def _compute_task_term(self, batch: Representations) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.rates is not None
        assert self.support is not None
        assert self.agreement.memory is not None
        is_waiting = self.warm_up.mode != "full"
        logits = batch.get_matrix("target_logits").detach()
        if self._task == REGRESSION:
            self.support.update(batch.get_matrix("source_logits"))
            return (logits.new_zeros(()), {}) if is_waiting else self.support.compute_term(batch)
        self.rates.update(batch.get_matrix("source_logits"), logits, self._task, self.is_warming_up)
        is_segmentation = self._task.name == "segmentation"
        if not is_segmentation:
            logits = vote_with_neighbours(batch, self.agreement.memory, self.agreement.neighbours)
        if is_waiting:
            return logits.new_zeros(()), {}
        loss = self.rates.compute_loss(batch.get_matrix("augmented_logits"), logits, self._task)
        return (_SEGMENTATION_WEIGHT if is_segmentation else 1) * loss, {"consistency": loss}
