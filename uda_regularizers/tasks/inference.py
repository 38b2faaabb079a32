"""Infer the task from the gradient of the task loss, however that loss is implemented.

A softmax loss is invariant to a shift of all class scores, so its gradient sums to zero over the
classes. The gradient of binary cross-entropy is proportional to sigmoid(logits) - labels, which
determines the labels. Any gradient could come from a regression loss, so that is inferred only
from the names of torch's own regression losses in the graph.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from .task import BINARY, MULTICLASS, MULTILABEL, SEGMENTATION, SIGMOID_SEGMENTATION, Task

# Both tolerances allow for bf16 rounding, and for a small auxiliary loss on the logits.
_GRADIENT_TOLERANCE = 0.05
_LABEL_TOLERANCE = 0.03
# Fewer multi-label samples could each have exactly one label by chance.
_MIN_SAMPLES_FOR_EXCLUSIVE_LABELS = 8
_REGRESSION_NODE = re.compile("MseLoss|SmoothL1Loss|HuberLoss")
_CLASSIFICATION_NODE = re.compile("Sigmoid|Softmax|Softplus|Logsumexp|CrossEntropy|NllLoss|Margin")


class OutputGradient(NamedTuple):
    """An output and the task loss's gradient for it, both `(batch_size, positions, classes)`."""

    output: Tensor
    gradient: Tensor


def infer_task(candidates: Sequence[OutputGradient]) -> Task | None:
    """Return the task of the first of `candidates` that identifies one, or None."""
    for output, gradient in candidates:
        is_dense = not _is_negligible(gradient - gradient.mean(dim=1, keepdim=True), gradient)
        if gradient.shape[2] > 1 and _is_negligible(gradient.sum(dim=2), gradient):
            return SEGMENTATION if is_dense else MULTICLASS
        if not is_dense:
            output, gradient = output.mean(dim=1), gradient.sum(dim=1)
        if task := _infer_sigmoid_task(output.flatten(0, -2), gradient.flatten(0, -2)):
            return SIGMOID_SEGMENTATION if is_dense else task
    return None


def infer_segmentation_task(candidate: OutputGradient) -> Task:
    """Return the kind of a segmentation task: with exclusive classes, or with independent ones."""
    gradient = candidate.gradient
    is_exclusive = gradient.shape[2] > 1 and _is_negligible(gradient.sum(dim=2), gradient)
    return SEGMENTATION if is_exclusive else SIGMOID_SEGMENTATION


def is_regression_loss(candidate: OutputGradient, node_names: Collection[str]) -> bool:
    """Return whether the nodes between the head and the loss are those of a regression loss."""
    output, gradient = candidate
    if any(map(_CLASSIFICATION_NODE.search, node_names)):
        return False
    if any(map(_REGRESSION_NODE.search, node_names)):
        # Under a squared error, these labels are 0 or 1 if they are those of classes.
        labels = output - gradient * gradient.numel() / 2
        return bool((labels - labels.round().clamp(0, 1)).abs().max() > _LABEL_TOLERANCE)
    magnitudes = gradient.abs()
    return "AbsBackward0" in node_names and _is_negligible(magnitudes - magnitudes.mean(), gradient)


def _is_negligible(residual: Tensor, gradient: Tensor) -> bool:
    return bool(residual.norm() < _GRADIENT_TOLERANCE * gradient.norm())


def _infer_sigmoid_task(logits: Tensor, gradient: Tensor) -> Task | None:
    """Recover the labels under each reduction of binary cross-entropy, and infer their task."""
    sample_count, class_count = logits.shape
    for divisor in (sample_count * class_count, sample_count, 1):
        labels = logits.sigmoid() - divisor * gradient
        if (labels - labels.clamp(0, 1)).abs().max() > _LABEL_TOLERANCE:
            continue
        # Rounding errors add up over the classes, and a second label would add 1.
        sum_tolerance = min(_LABEL_TOLERANCE + 0.001 * class_count, 0.25)
        sums_to_one = (labels.sum(dim=1) - 1).abs().max() < sum_tolerance
        # Two logits near 0 also sum to 1 under a wrong divisor, but are alike in all samples.
        if class_count > 1 and sums_to_one and (labels - labels[0]).abs().max() > 0.25:
            return MULTICLASS if sample_count >= _MIN_SAMPLES_FOR_EXCLUSIVE_LABELS else None
        if (labels - labels.round()).abs().max() < _LABEL_TOLERANCE:
            return BINARY if class_count == 1 else MULTILABEL
    return None
