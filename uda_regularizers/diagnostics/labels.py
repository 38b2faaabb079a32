"""Read the task from source labels, and arrange them like the model's outputs."""

import torch.nn.functional as F
from torch import Tensor

from ..models.activations import Activations
from ..tasks import task as tasks
from ..tasks.task import Task
from ..validation import describe_value


def infer_task(activations: Activations, labels: Tensor | None, given_task: Task | None) -> Task:
    """Return the task of a source batch. Without labels, only a multiclass one is recognized."""
    batch_size, output_count = len(activations.logits), activations.logits.shape[-1]
    if given_task is not None and given_task != tasks.SEGMENTATION:
        return given_task
    spatial_rank = len(activations.spatial_shape)
    is_dense = labels is not None and activations.is_dense and labels.ndim > spatial_rank
    is_dense = is_dense and labels is not None and labels.numel() > batch_size * output_count
    has_indices = labels is None or labels.ndim == 1 + (spatial_rank if is_dense else 0)
    if given_task is not None:
        is_exclusive = output_count > 1 and has_indices
        return tasks.SEGMENTATION if is_exclusive else tasks.SIGMOID_SEGMENTATION
    if output_count > 1 and has_indices and (labels is not None or not activations.is_dense):
        return tasks.SEGMENTATION if is_dense else tasks.MULTICLASS
    if labels is None:
        raise ValueError(
            f"Cannot infer the task of {describe_value(activations.logits)} without source labels. "
            f"Pass task=, one of {list(tasks.TASKS)}."
        )
    if not is_dense and output_count > 1:
        sums = labels.reshape(batch_size, -1).sum(dim=1)
        if labels.min() >= 0 and (sums - 1).abs().max() < 1e-2:
            return tasks.MULTICLASS
    if not ((labels == 0) | (labels == 1)).all():
        return tasks.REGRESSION
    if is_dense:
        return tasks.SIGMOID_SEGMENTATION
    return tasks.BINARY if output_count == 1 else tasks.MULTILABEL


def arrange_labels(labels: Tensor, activations: Activations, task: Task) -> Tensor:
    """Return `labels` shaped like the logits, or without the last dimension if they are indices."""
    logits, shape, original = activations.logits, activations.spatial_shape, labels
    if activations.is_dense:
        if labels.ndim == 1 + len(shape):
            labels = labels[:, None]
        elif labels.shape[1:] == (*shape, logits.shape[2]):
            labels = labels.movedim(-1, 1)
        if labels.ndim == 2 + len(shape):
            labels = F.interpolate(labels.float(), shape, mode="nearest-exact").flatten(2).mT
    is_like_logits = labels.numel() == logits.numel()
    if task.activation != "softmax" and is_like_logits:
        return labels.reshape(logits.shape).to(logits.dtype)
    if task.activation == "softmax" and is_like_logits:
        return labels.reshape(logits.shape).float().argmax(dim=-1)
    if task.activation == "softmax" and labels.numel() == logits[..., 0].numel():
        return labels.reshape(logits.shape[:-1]).long()
    raise ValueError(
        f"Expected source labels that fit logits of shape {tuple(logits.shape)} for "
        f"task={task.name!r}, got {describe_value(original)}."
    )


def find_labelled_positions(labels: Tensor, output_count: int, task: Task) -> Tensor:
    """Return `(batch_size, positions)`, false where `labels` has an ignore index or a NaN."""
    if task.activation == "softmax":
        return (labels >= 0) & (labels < output_count)
    is_valid = (labels >= 0) & (labels <= 1) if task.activation == "sigmoid" else labels.isfinite()
    return is_valid.all(dim=2)
