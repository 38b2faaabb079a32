"""Shuffle and rebatch a target that cannot be indexed, in bounded memory."""

import collections
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from .loaders import is_too_small
from .model_call import Inputs, ModelCall

_MAX_BYTES, _MAX_SAMPLES = 2**29, 2**14
# A byte of accelerator memory counts as this many.
_ACCELERATOR_BYTE_WEIGHT = 4

type _Sample = tuple[Tensor, ...]


class ShuffleBuffer:
    """A first-in, first-out window of batches, from which samples are drawn uniformly.

    Samples are batched only with those of the same shapes, so a padded length is preserved.

    Attributes:
        batches: The batches in the window, the oldest first.
    """

    def __init__(self) -> None:
        self.batches = collections.deque[Inputs]()
        self._buckets: dict[object, collections.deque[_Sample]] = {}
        self._byte_count = self._sample_count = 0

    @property
    def is_full(self) -> bool:
        return self._byte_count >= _MAX_BYTES or self._sample_count >= _MAX_SAMPLES

    @property
    def is_over_capacity(self) -> bool:
        """Whether batches have grown so much that the window should hold fewer of them."""
        return self._byte_count > 2 * _MAX_BYTES and len(self.batches) > 1

    def can_serve(self, source: ModelCall) -> bool:
        """Return whether the buffer has samples with exactly the batched inputs of `source`."""
        paths = {path for path, tensor in source.inputs.items() if len(tensor) == source.batch_size}
        return bool(self.batches) and self.batches[0].keys() == paths

    def push(self, inputs: Inputs) -> None:
        """Append a copy of `inputs`, because a loader may reuse its memory."""
        inputs = {path: tensor.detach().clone() for path, tensor in inputs.items()}
        self.batches.append(inputs)
        bucket = self._buckets.setdefault(_get_signature(inputs), collections.deque())
        bucket.extend(zip(*inputs.values(), strict=True))
        self._update_counts(inputs, 1)

    def pop(self) -> None:
        """Remove the oldest batch."""
        inputs = self.batches.popleft()
        bucket = self._buckets[signature := _get_signature(inputs)]
        for _ in range(get_batch_size(inputs)):
            bucket.popleft()
        if not bucket:
            del self._buckets[signature]
        self._update_counts(inputs, -1)

    def draw_inputs(self, source_size: int, seed: int) -> Inputs:
        """Return as many distinct samples as a random batch has, or `source_size` if it is tiny."""
        generator = random.Random(seed)
        template = generator.choice(self.batches)
        bucket = self._buckets[_get_signature(template)]
        count = get_batch_size(template)
        count = source_size if is_too_small(count, source_size) else count
        samples: Sequence[_Sample] = bucket
        if count < len(bucket):
            samples = [bucket[index] for index in generator.sample(range(len(bucket)), count)]
        columns = zip(*samples, strict=True)
        return dict(zip(template, map(torch.stack, columns), strict=True))

    def _update_counts(self, inputs: Inputs, sign: int) -> None:
        self._sample_count += sign * get_batch_size(inputs)
        for tensor in inputs.values():
            weight = 1 if tensor.is_cpu else _ACCELERATOR_BYTE_WEIGHT
            self._byte_count += sign * weight * tensor.nbytes


def has_independent_samples(inputs: Inputs) -> bool:
    """Return False for inputs with an edge list or an adjacency matrix, which index the samples."""
    batch_size, (_, *other_inputs) = get_batch_size(inputs), inputs.values()
    return all(
        len(tensor) == batch_size
        and not (tensor.is_floating_point() and tensor.shape[1:] == (batch_size,))
        for tensor in other_inputs
    )


def get_batch_size(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def _get_signature(inputs: Inputs) -> object:
    return tuple(
        (path, tensor.shape[1:], tensor.dtype, tensor.device) for path, tensor in inputs.items()
    )
