"""Self-training of a perturbed view on the neighbours' predictions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .memory import Neighbours
from .neighbourhood import MIN_FREQUENCY, NeighbourhoodAgreement

# A label's mass rises from the first value with the sample's familiarity, and reaches 1 at the
# batch's median. The remainder is the sample's own prediction, with its logits scaled by the third.
_MIN_LABEL_MASS, _LABEL_MASS_SLOPE, _FLATTENING = 0.3, 1.4, 0.3
# A sample's own vote weighs this fraction of its neighbours', and more below this many stored
# samples for each class, where neighbours are often of another class.
_MIN_OWN_WEIGHT, _RELIABLE_SAMPLES_PER_CLASS = 0.5, 12
# The exponents that sharpen each neighbour's prediction, and the sum of the votes.
_VOTE_EXPONENT, _LABEL_EXPONENT = 2.5, 2.0


class Consistency(NamedTuple):
    """The loss, and each label's unsmoothed mass, as a column."""

    loss: Tensor
    label_mass: Tensor


@register_regularizer("consistency")
class ViewConsistency(NeighbourhoodAgreement):
    """Trains a perturbed view of each target sample toward the class of the sample's neighbours.

    Reads both domains' features, `(batch_size, num_features)`, and logits, and `augmented_logits`
    if they are given. The votes are balanced toward the source's class prior. The half of a
    batch that is less confident and further from the source gets smoothed labels, so that a class
    which the source lacks keeps a low confidence.

    Args:
        weight: The factor of the cross-entropy.
        neighbours: The number of samples that vote.
        memory: Samples stored for each domain. None means 32 for each class, from 1,024 to 4,096.
        num_features: The number of features. Only use without `attach` needs it.
        num_classes: The number of classes, likewise.

    Raises:
        ValueError: If an argument is out of range.
    """

    needs_augmented_view = True

    def __init__(
        self,
        weight: float = 0.5,
        *,
        neighbours: int = 5,
        memory: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        sizes = {"num_features": num_features, "num_classes": num_classes}
        super().__init__(weight, neighbours=neighbours, memory=memory, **sizes)

    def compute(self, batch: Representations) -> Term:
        neighbours, predictions = self.query_memory(batch)
        prior = F.normalize(neighbours.source_mass, p=1, dim=0)
        loss = self.compute_loss(batch, neighbours, predictions, prior).loss
        return self.weight * loss, {"consistency": loss, "domain_separation": neighbours.separation}

    def compute_loss(
        self,
        batch: Representations,
        neighbours: Neighbours,
        predictions: Tensor,
        prior: Tensor | None,
    ) -> Consistency:
        """Compute the unweighted loss.

        Args:
            batch: The step's representations.
            neighbours: The first result of `query_memory`.
            predictions: Its second result.
            prior: `(num_classes,)`, the class frequencies that the votes are balanced toward.
                None turns off the balancing, and also the smoothing, which would then let a
                familiar class absorb an unfamiliar one.

        Returns:
            The loss, and the labels' mass.
        """
        votes = _sharpen(neighbours.predictions, _VOTE_EXPONENT)
        if prior is not None:
            floor = MIN_FREQUENCY / len(prior)
            balance = (prior + floor) / (F.normalize(neighbours.target_mass, p=1, dim=0) + floor)
            votes = votes * balance.where(neighbours.is_target[..., None], 1.0)
        unreliability = 1 - neighbours.target_mass.mean() / _RELIABLE_SAMPLES_PER_CLASS
        own_weight = self.neighbours * unreliability.clamp_min(_MIN_OWN_WEIGHT)
        votes = votes.sum(dim=1) + own_weight * _sharpen(predictions, _VOTE_EXPONENT)

        logits = batch.get_class_scores(
            "target_logits" if batch.augmented_logits is None else "augmented_logits"
        )
        labels = _sharpen(votes, _LABEL_EXPONENT).to(logits.dtype)
        if prior is None:
            return Consistency(F.cross_entropy(logits, labels), logits.new_ones(len(logits), 1))
        label_mass = _compute_label_mass(neighbours, predictions).to(logits.dtype)
        labels = (_FLATTENING * logits.detach()).softmax(dim=1).lerp(labels, label_mass)
        return Consistency(F.cross_entropy(logits, labels), label_mass)


def _compute_label_mass(neighbours: Neighbours, predictions: Tensor) -> Tensor:
    """Familiarity is the mean quantile, in the batch, of source similarity and of confidence."""
    probabilities = torch.cat([predictions[:, None], neighbours.predictions], dim=1)
    # Near 1, float32 resolves the other classes' probability, but not the top class's.
    doubt = probabilities.scatter(2, probabilities.argmax(dim=2, keepdim=True), 0).sum(dim=2)
    confidence = -(doubt[:, 0] + doubt[:, 1:].mean(dim=1))
    quantiles = _compute_quantiles(torch.stack([neighbours.source_similarity, confidence]))
    return (_MIN_LABEL_MASS + _LABEL_MASS_SLOPE * quantiles.mean(dim=0)).clamp_max(1)[:, None]


def _sharpen(weights: Tensor, exponent: float) -> Tensor:
    return F.normalize(weights.pow(exponent), p=1, dim=-1)


def _compute_quantiles(values: Tensor) -> Tensor:
    """Return each value's mid-rank in its row, from 0 to 1."""
    return ((values[:, :, None] - values[:, None]).sign().mean(dim=2) + 1) / 2
