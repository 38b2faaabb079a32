"""A memory of recent samples of both domains, for looking up a target sample's neighbours."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...precision import disable_autocast

# A stored sample counts as an earlier occurrence of the same input if its cosine distance is below
# _DUPLICATE_DISTANCE, and below _DUPLICATE_RATIO times the distance at _DUPLICATE_REFERENCE_RANK.
_DUPLICATE_DISTANCE, _DUPLICATE_RATIO, _DUPLICATE_REFERENCE_RANK = 0.1, 0.25, 5
_CENTRE_MOMENTUM = 0.05
TEMPERATURE = 0.5
"""The divisor of the logits in the stored predictions."""
# Added to the similarity of an empty slot.
_EMPTY_PENALTY = -4.0
# Above the first number of classes, a sample stores only the second number of probabilities.
_MAX_DENSE_CLASS_COUNT, _SPARSE_CLASS_COUNT = 256, 32
# A sample's contribution to the centre is limited to this multiple of the median norm.
_MAX_NORM_RATIO = 4.0


class Neighbours(NamedTuple):
    """The nearest stored samples, of either domain, of each target sample."""

    predictions: Tensor
    """`(batch_size, neighbours, classes)`, and zero where the memory had too few samples."""
    is_target: Tensor
    source_mass: Tensor
    target_mass: Tensor
    """The sum of all stored predictions of that domain."""
    separation: Tensor
    """1 if no neighbour is a source sample, and 0 if as many are as the classes predict.

    NaN for a non-finite batch.
    """
    source_similarity: Tensor
    """`(batch_size,)`, the cosine with the nearest source sample."""


class FeatureMemory(nn.Module):
    """Two ring buffers, the source's and the target's, of feature directions and predictions.

    Samples have no identifiers, so a new sample evicts its one near-duplicate. Otherwise a small
    data set would fill each sample's neighbourhood with copies of itself.
    """

    directions: Tensor
    predictions: Tensor
    classes: Tensor | None
    """The class of each entry of `predictions`, or None if that has all classes."""
    present: Tensor
    centre: Tensor
    written: Tensor

    def __init__(self, capacity: int, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.sizes = num_features, num_classes
        self.register_buffer("directions", torch.zeros(2, capacity, num_features))
        is_dense = num_classes <= _MAX_DENSE_CLASS_COUNT
        shape = 2, capacity, num_classes if is_dense else _SPARSE_CLASS_COUNT
        self.register_buffer("predictions", torch.zeros(shape))
        self.register_buffer("classes", None if is_dense else torch.zeros(shape, dtype=torch.int32))
        self.register_buffer("present", torch.zeros(2, capacity))
        self.register_buffer("centre", torch.zeros(num_features))
        self.register_buffer("written", torch.zeros(2, dtype=torch.long))

    @torch.no_grad()
    def query_and_update(
        self, features: Tensor, predictions: Tensor, source_size: int, neighbour_count: int
    ) -> Neighbours:
        """Return the target samples' neighbours, and store all samples. The source comes first."""
        features, predictions = (tensor.to(self.centre.dtype) for tensor in (features, predictions))
        # A non-finite batch must not change the state.
        is_finite = (features.sum() + predictions.sum()).isfinite()
        momentum = torch.where(self.written[0] == 0, 1.0, _CENTRE_MOMENTUM).to(features.dtype)
        weights = (_MAX_NORM_RATIO / compute_relative_norms(features)).clamp_max(1)
        mean = (features * weights[:, None]).mean(dim=0)
        self.centre.copy_(self.centre.lerp(mean, momentum).where(is_finite, self.centre))
        sizes = [source_size, len(features) - source_size]
        source, target = F.normalize(features - self.centre).split_with_sizes(sizes)

        penalty = (1 - self.present) * _EMPTY_PENALTY
        with disable_autocast(features):
            source_similarity = torch.addmm(penalty[0], source, self.directions[0].T)
            similarity = torch.addmm(penalty.flatten(), target, self.directions.flatten(0, 1).T)
            target_similarity = similarity[:, self.present.shape[1] :]
            duplicates = _find_duplicates(source_similarity), _find_duplicates(target_similarity)
            nearest, is_duplicate = duplicates[1]
            target_similarity.scatter_add_(
                1, nearest, is_duplicate * penalty.new_full((), _EMPTY_PENALTY)
            )
            neighbours = self._collect_neighbours(
                similarity, neighbour_count, predictions[source_size:]
            )
        samples = zip((source, target), predictions.split_with_sizes(sizes), strict=True)
        for domain, (nearest, is_duplicate) in enumerate(duplicates):
            keep_mask = (~(is_finite & is_duplicate)).to(features.dtype)
            self.present[domain].scatter_reduce_(0, nearest[:, 0], keep_mask[:, 0], "amin")
            self._write_samples(domain, *next(samples), is_finite)
        return neighbours._replace(separation=neighbours.separation.where(is_finite, torch.nan))

    def get_recent_samples(self, domain: int) -> tuple[Tensor, Tensor]:
        """Return the directions and logits of a domain's samples, 0 for the source and 1 otherwise.

        The first half of all samples so far is left out, as the model has changed since.
        """
        capacity, written = self.present.shape[1], self.written[domain]
        ages = (written - 1 - torch.arange(capacity, device=written.device)) % capacity
        mask = (self.present[domain] > 0) & (2 * ages < written)
        predictions = self._read_predictions(domain * capacity + mask.nonzero()[:, 0])
        if self.classes is not None:
            stored = self.predictions[domain, mask]
            remainder = (1 - stored.sum(dim=1)).clamp_min(torch.finfo(torch.float32).eps)
            floor = torch.minimum(remainder / self.sizes[1], stored.amin(dim=1))
            predictions = predictions.maximum(floor[:, None])
        predictions = predictions.clamp_min(torch.finfo(torch.float32).tiny)
        return self.directions[domain, mask], TEMPERATURE * predictions.log()

    def migrate_state(self, state: dict[str, Any], prefix: str) -> None:
        """Keep the largest of the probabilities, all of which format versions 1 and 2 stored."""
        predictions = state.get(f"{prefix}predictions")
        if (
            self.classes is not None
            and predictions is not None
            and predictions.shape[-1] == self.sizes[1]
        ):
            values, classes = predictions.topk(_SPARSE_CLASS_COUNT)
            state |= {f"{prefix}predictions": values, f"{prefix}classes": classes.int()}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.migrate_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _read_predictions(self, slots: Tensor) -> Tensor:
        """Return all classes' probabilities. The target's `slots` follow the source's."""
        values = self.predictions.flatten(0, 1)[slots]
        if self.classes is None:
            return values
        dense = values.new_zeros(*slots.shape, self.sizes[1])
        return dense.scatter_(-1, self.classes.flatten(0, 1)[slots].long(), values)

    def _sum_predictions(self) -> Tensor:
        if self.classes is None:
            return (self.present[:, None] @ self.predictions)[:, 0]
        values = (self.present[..., None] * self.predictions).flatten(1)
        return values.new_zeros(2, self.sizes[1]).scatter_add_(
            1, self.classes.flatten(1).long(), values
        )

    def _collect_neighbours(
        self, similarity: Tensor, count: int, predictions: Tensor
    ) -> Neighbours:
        capacity = self.present.shape[1]
        top_similarity, index = similarity.topk(count, sorted=False)
        is_filled, is_target = top_similarity > _EMPTY_PENALTY / 2, index >= capacity
        source_mass, target_mass = self._sum_predictions().unbind()
        # By class, so that a different class prior alone does not count as a shift.
        source_fraction = (source_mass + 1e-12) / (source_mass + target_mass + 2e-12)
        expected = (is_filled * (predictions @ source_fraction)[:, None]).sum()
        ratio = (is_filled & ~is_target).sum() / expected.clamp_min(1e-12)
        separation = (1 - ratio).clamp_min(-1) * is_filled.any()
        neighbour_predictions = self._read_predictions(index) * is_filled[..., None]
        source_similarity = similarity[:, :capacity].amax(dim=1)
        return Neighbours(
            neighbour_predictions,
            is_target,
            source_mass,
            target_mass,
            separation,
            source_similarity,
        )

    def _write_samples(
        self, domain: int, directions: Tensor, predictions: Tensor, is_finite: Tensor
    ) -> None:
        capacity = self.present.shape[1]
        count = min(len(directions), capacity)
        slots = (self.written[domain] + torch.arange(count, device=directions.device)) % capacity
        columns = [(self.directions, directions), (self.present, directions.new_ones(count))]
        if self.classes is not None:
            predictions, classes = predictions.topk(_SPARSE_CLASS_COUNT)
            columns.append((self.classes, classes.int()))
        for rings, values in (*columns, (self.predictions, predictions)):
            ring = rings[domain]
            ring.index_copy_(0, slots, values[:count].where(is_finite, ring[slots]))
        self.written[domain].add_(is_finite * count)


def compute_relative_norms(features: Tensor) -> Tensor:
    """Return each sample's norm over the batch's median norm, or 1 if that median is 0."""
    norms = torch.linalg.vector_norm(features, dim=1)
    median = norms.sort().values[(len(norms) - 1) // 2]
    return torch.where(median > 0, norms / median, 1.0)


def _find_duplicates(similarity: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's nearest slot, and whether it holds the same input, as columns."""
    nearest = similarity.topk(min(_DUPLICATE_REFERENCE_RANK, similarity.shape[1]))
    distances = 1 - nearest.values
    limit = (_DUPLICATE_RATIO * distances[:, -1:]).clamp_max(_DUPLICATE_DISTANCE)
    return nearest.indices[:, :1], distances[:, :1] <= limit
