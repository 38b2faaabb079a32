"""Targets that cannot be indexed, in the orders and batch sizes that users' loaders may have."""

from collections.abc import Callable, Iterator

from torch import Tensor

from .domain import Domain


class TargetStream:
    """A re-iterable of batches. "sorted" is in class order, and "unbatched" has batch size 1."""

    def __init__(
        self, kind: str, domain: Domain, batch_size: int, normalize: Callable[[Tensor], Tensor]
    ) -> None:
        is_sorted = kind == "sorted"
        self._samples = domain.images[domain.labels.argsort()] if is_sorted else domain.images
        self._batch_size, self._normalize = batch_size if is_sorted else 1, normalize

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._normalize, self._samples.split(self._batch_size))
