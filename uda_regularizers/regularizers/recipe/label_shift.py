"""Estimate, without target labels, whether the target has the source's class prior.

A covariate shift also concentrates the predictions in few classes, but partly by shifting and
shrinking the logits, and its samples can be assigned at the source's prior without splitting
their clusters.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NEIGHBOUR_COUNT, _SMOOTHING_ROUNDS, _SINKHORN_ROUNDS = 10, 2, 50
# Smoothing erases a class that has fewer samples than neighbours, so the returned prior uses one
# neighbour for this many samples per class.
_SAMPLES_PER_NEIGHBOUR = 5
_BALANCING_TEMPERATURE = 0.5
_EPSILON = 1e-6


class LabelShift(NamedTuple):
    """The evidence for a label shift.

    Attributes:
        target_prior: `(num_classes,)`, the class frequencies of the smoothed predictions.
        distance: The total variation of such frequencies from the source's prior, averaged with
            that after giving the logits the source's mean and scale.
        coherence: The neighbours' agreement at the source's prior, over that of the predictions.
        centring_gain: The rise of the samples' cosine with the nearest class mean of the source's
            logits, when they are centred on their own mean. A label shift makes it negative.
        scale: The standard deviation of the logits, over that of the source's.
    """

    target_prior: Tensor
    distance: float
    coherence: float
    centring_gain: float
    scale: float


def estimate_label_shift(source_logits: Tensor, logits: Tensor, features: Tensor) -> LabelShift:
    """Compare the target's `logits` and `features`, of at least 2 samples, with the source."""
    source_prior = source_logits.softmax(dim=1).mean(dim=0)
    directions = F.normalize(features - features.mean(dim=0))
    similarity = (directions @ directions.T).fill_diagonal_(-torch.inf)
    neighbours = similarity.topk(min(_NEIGHBOUR_COUNT, len(logits) - 1)).indices
    priors = [
        _estimate_prior(values, neighbours)
        for values in (logits, _match_moments(logits, source_logits))
    ]
    distance = (torch.stack(priors) - source_prior).abs().sum(dim=1).mean().item() / 2
    balanced, unbalanced = (
        _measure_agreement(values, neighbours)
        for values in (_balance(logits, source_prior), logits)
    )
    neighbour_count = max(1, len(logits) // (_SAMPLES_PER_NEIGHBOUR * logits.shape[1]))
    return LabelShift(
        _estimate_prior(logits, neighbours[:, :neighbour_count]),
        distance,
        balanced / max(unbalanced, _EPSILON),
        _measure_centring_gain(source_logits, logits, neighbours[:, : max(2, neighbour_count)]),
        (_compute_scale(logits) / _compute_scale(source_logits)).item(),
    )


def measure_information(logits: Tensor) -> float:
    """Return the fraction, 0 to 1, of the class prior's entropy that the predictions remove."""
    probabilities = logits.softmax(dim=1)
    marginal_entropy = torch.special.entr(probabilities.mean(dim=0)).sum().clamp_min(_EPSILON)
    return 1 - (torch.special.entr(probabilities).sum(dim=1).mean() / marginal_entropy).item()


def _compute_scale(logits: Tensor) -> Tensor:
    return (logits - logits.mean(dim=0)).var(dim=1).mean().sqrt().clamp_min(_EPSILON)


def _match_moments(logits: Tensor, reference: Tensor) -> Tensor:
    factor = _compute_scale(reference) / _compute_scale(logits)
    return (logits - logits.mean(dim=0)) * factor + reference.mean(dim=0)


def _measure_centring_gain(source_logits: Tensor, logits: Tensor, neighbours: Tensor) -> float:
    source, target = (
        values - values.mean(dim=1, keepdim=True) for values in (source_logits, logits)
    )
    membership = source.argmax(dim=1).unique()[:, None] == source.argmax(dim=1)
    class_directions = F.normalize(membership.to(source.dtype) @ (source - source.mean(dim=0)))
    target = F.embedding_bag(neighbours, target, mode="mean")
    centred, uncentred = (
        (F.normalize(target - values.mean(dim=0)) @ class_directions.T).amax(dim=1).mean()
        for values in (target, source)
    )
    return (centred - uncentred).item()


def _estimate_prior(logits: Tensor, neighbours: Tensor) -> Tensor:
    probabilities = logits.softmax(dim=1)
    for _ in range(_SMOOTHING_ROUNDS):
        probabilities = F.embedding_bag(neighbours, probabilities, mode="mean")
    return _count_predictions(probabilities)


def _count_predictions(scores: Tensor) -> Tensor:
    counts = scores.argmax(dim=1).bincount(minlength=scores.shape[1])
    return counts.to(scores.dtype) / len(scores)


def _balance(logits: Tensor, prior: Tensor) -> Tensor:
    """Add the class biases under which the mean prediction is `prior`, by Sinkhorn iteration."""
    logits = logits / _BALANCING_TEMPERATURE
    for _ in range(_SINKHORN_ROUNDS):
        logits = (
            logits + ((prior + _EPSILON) / (logits.softmax(dim=1).mean(dim=0) + _EPSILON)).log()
        )
    return logits


def _measure_agreement(logits: Tensor, neighbours: Tensor) -> float:
    """Return Cohen's kappa between each sample's predicted class and its neighbours'."""
    classes, chance = logits.argmax(dim=1), _count_predictions(logits).square().sum()
    agreement = (classes[neighbours] == classes[:, None]).float().mean()
    return ((agreement - chance) / (1 - chance + _EPSILON)).item()
