"""Self-training on the neighbours' predictions, after Liang et al. 2021."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import validation
from ...representations import Representations
from ..base import ModelInfo, Regularizer, Term
from ..registry import register_regularizer
from .memory import TEMPERATURE, FeatureMemory, Neighbours

_SAMPLES_PER_CLASS, _MIN_MEMORY, _MAX_MEMORY = 32, 1024, 4096
# Relative to a uniform prior. It bounds the weight of a class that is rare in the target.
MIN_FREQUENCY = 0.01


@register_regularizer("neighbours")
class NeighbourhoodAgreement(Regularizer):
    """Trains each target sample toward the class of its nearest recent samples, of both domains.

    Reads both domains' features, `(batch_size, num_features)`, and logits. A target neighbour's
    vote is divided by its class's frequency in the target, which keeps large classes from absorbing
    small ones. A source neighbour's vote is not weighted.

    Args:
        weight: The factor of the cross-entropy.
        neighbours: The number of samples that vote.
        memory: Samples stored for each domain. None means 32 for each class, from 1,024 to 4,096.
        num_features: The number of features. Only use without `attach` needs it.
        num_classes: The number of classes, likewise.

    Raises:
        ValueError: If an argument is out of range.
    """

    tasks = ("multiclass",)

    def __init__(
        self,
        weight: float = 0.2,
        *,
        neighbours: int = 5,
        memory: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(weight)
        self.neighbours = validation.validate_count("neighbours", neighbours)
        self._capacity = None if memory is None else validation.validate_count("memory", memory)
        self.memory: FeatureMemory | None = None
        if num_features is not None and num_classes is not None:
            sizes = (
                validation.validate_count("num_features", num_features),
                validation.validate_count("num_classes", num_classes),
            )
            self._create_memory(*sizes)

    def _create_memory(self, num_features: int, num_classes: int) -> None:
        capacity = min(max(_SAMPLES_PER_CLASS * num_classes, _MIN_MEMORY), _MAX_MEMORY)
        self.memory = FeatureMemory(
            max(self._capacity or capacity, self.neighbours), num_features, num_classes
        )

    def build(self, model: ModelInfo) -> None:
        self._create_memory(model.num_features, model.num_classes)

    def compute(self, batch: Representations) -> Term:
        neighbours, _ = self.query_memory(batch)
        support, classes = _count_votes(neighbours)
        logits = batch.get_class_scores("target_logits")
        loss = (support * F.cross_entropy(logits, classes, reduction="none")).mean()
        metrics = {"neighbour_loss": loss, "domain_separation": neighbours.separation}
        return self.weight * loss, metrics

    def query_memory(self, batch: Representations) -> tuple[Neighbours, Tensor]:
        """Store `batch`, and return its target samples' neighbours and sharpened predictions."""
        features = torch.cat(batch.features()).detach()
        source, target = (
            batch.get_class_scores("source_logits"),
            batch.get_class_scores("target_logits"),
        )
        sizes = features.shape[1], target.shape[1]
        if self.memory is None or self.memory.sizes != sizes:
            raise ValueError(
                f"Expected a memory for {sizes[0]} features and {sizes[1]} classes, got "
                f"{self.memory and self.memory.sizes}. Without attach, write "
                f"{type(self).__name__}(weight, num_features={sizes[0]}, num_classes={sizes[1]})."
            )
        predictions = (torch.cat([source, target]).detach() / TEMPERATURE).softmax(dim=1)
        neighbours = self.memory.query_and_update(
            features, predictions, len(source), self.neighbours
        )
        return neighbours, predictions[len(source) :]

    def extra_repr(self) -> str:
        return f"weight={self.weight}, neighbours={self.neighbours}"


def _count_votes(neighbours: Neighbours) -> tuple[Tensor, Tensor]:
    """Return the winning class's fraction of the votes, 0 if there were none, and that class."""
    mass = neighbours.target_mass
    frequency = mass / mass.mean().clamp_min(1e-12) + MIN_FREQUENCY
    votes = (neighbours.predictions / frequency.where(neighbours.is_target[..., None], 1.0)).sum(
        dim=1
    )
    return F.normalize(votes, p=1).max(dim=1)
