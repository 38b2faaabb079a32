"""The measures of a diagnosis that depend on what the model's outputs mean."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import prediction_information
from ..tasks.task import MULTICLASS, REGRESSION, Task
from . import measures
from .embedding import Embedding

_MIN_VARIANCE = 1e-12


class PredictionMeasures(NamedTuple):
    """The fields of `Diagnosis` with the same names. Those that need classes are optional."""

    neighbour_agreement: float
    source_fit: float | None
    source_balance: Tensor
    target_balance: Tensor
    source_accuracy: float | None = None
    confidence: float | None = None
    prediction_information: float | None = None
    neighbourhood_density: float | None = None


def measure_predictions(source: Embedding, target: Embedding, task: Task) -> PredictionMeasures:
    neighbours = measures.find_neighbours(target.features)
    if task == REGRESSION:
        return _measure_values(source, target, neighbours)
    source_predictions, predictions = (_predict(item.logits, task) for item in (source, target))
    accuracy = fit = None
    if source.labels is not None:
        labels = source.labels > 0.5
        if task.activation == "softmax":
            labels = source.labels[:, None] == torch.arange(predictions.shape[1]).to(source.labels)
        accuracy = (source_predictions == labels).all(dim=1).float().mean().item()
        fit = _compute_macro_f1(source_predictions, labels, labels.any(dim=0))
    logits, density = target.logits, None
    if task == MULTICLASS:
        classes, fit = logits.argmax(dim=1), accuracy
        agreement = (classes[neighbours] == classes[:, None]).float().mean().item()
        density = measures.compute_neighbourhood_density(logits)
    else:
        # By class, as a model that predicts no positive at all agrees with itself everywhere.
        repeated = predictions.repeat_interleave(neighbours.shape[1], dim=0)
        is_expected = source_predictions.any(dim=0) | predictions.any(dim=0)
        agreement = _compute_macro_f1(predictions[neighbours.flatten()], repeated, is_expected)
    if task.activation == "softmax":
        confidence = logits.softmax(dim=1).amax(dim=1).mean().item()
        information = prediction_information(logits).item()
    else:
        confidence, information = logits.abs().sigmoid().mean().item(), None
    balances = (tensor.float().mean(dim=0).cpu() for tensor in (source_predictions, predictions))
    return PredictionMeasures(
        agreement, fit, next(balances), next(balances), accuracy, confidence, information, density
    )


def _measure_values(source: Embedding, target: Embedding, neighbours: Tensor) -> PredictionMeasures:
    outputs = target.logits
    agreement = _compute_r_squared(outputs[neighbours].mean(dim=1), outputs)
    fit = None if source.labels is None else _compute_r_squared(source.logits, source.labels)
    return PredictionMeasures(agreement, fit, source.logits.mean(0).cpu(), outputs.mean(0).cpu())


def _predict(logits: Tensor, task: Task) -> Tensor:
    if task.activation == "softmax":
        return F.one_hot(logits.argmax(dim=1), logits.shape[1]).bool()
    return logits > 0


def _compute_macro_f1(predictions: Tensor, labels: Tensor, class_mask: Tensor) -> float:
    counts = predictions.sum(dim=0) + labels.sum(dim=0)
    f1 = 2 * (predictions & labels).sum(dim=0) / counts.clamp_min(1)
    return f1[class_mask].mean().nan_to_num().item()


def _compute_r_squared(actual: Tensor, expected: Tensor) -> float:
    """Return R², at least -1. Constant `expected` values give 0."""
    variance = expected.var(dim=0, correction=0).mean().item()
    error = F.mse_loss(actual, expected.to(actual)).item()
    return max(1 - error / variance, -1.0) if variance > _MIN_VARIANCE else 0.0
