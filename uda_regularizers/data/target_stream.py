"""An endless stream of target batches."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..validation import describe_value
from .batches import select_target_inputs
from .loaders import (
    choose_batch_size,
    is_sequential,
    is_too_small,
    rebuild_loader,
    unshare_iterator,
    yields_random_batches,
)
from .model_call import Inputs, ModelCall
from .random_state import is_capturing_graph, isolate_random_state
from .shuffle_buffer import ShuffleBuffer, get_batch_size, has_independent_samples

_END = object()

type _Reader = Callable[[], Inputs | None]


class TargetStream:
    """Draws batches from a re-iterable, which it restarts at the end of each epoch.

    Args:
        batches: The re-iterable, or None if every batch is fed.
        transform: Applied to each drawn batch, outside autocast.
        rebatch: Shuffle the samples and enlarge very small batches, by rebuilding a `DataLoader`
            if possible, and otherwise through a `ShuffleBuffer`.
    """

    def __init__(
        self,
        batches: Iterable[Any] | None,
        transform: Callable[[Any], Any] | None = None,
        rebatch: bool = True,
    ) -> None:
        if isinstance(batches, Tensor | Dataset) and not isinstance(batches, IterableDataset):
            raise TypeError(
                f"Expected target to yield batches, got {describe_value(batches)}, which yields "
                "single samples. Wrap it in a DataLoader."
            )
        if batches is not None and (isinstance(batches, str) or not isinstance(batches, Iterable)):
            raise TypeError(
                f"Expected target to be an iterable of batches, got {describe_value(batches)}."
            )
        self._original, self._rebatch = batches, rebatch
        self._batch_size: int | None = None
        self._batches = self._derive_loader()
        self._transform = transform
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._read_ahead_count = self._offset = 0
        self._needs_buffer = rebatch and not yields_random_batches(batches)
        self._buffer = ShuffleBuffer()

    def draw_inputs(self, source: ModelCall, device: torch.device, is_batch_first: bool) -> Inputs:
        """Return the next target inputs for the call `source` of a model on `device`.

        `is_batch_first` is whether the first dimension of its inputs indexes the samples.
        """
        if self._batches is None:
            raise RuntimeError(
                "Expected a target batch for this forward pass, got none. Pass target= to attach, "
                "or call uda.feed(x_target) before each model(x)."
            )
        if is_capturing_graph(device):
            raise RuntimeError(
                "A CUDA graph would replay one batch of the target loader indefinitely. Call "
                "uda.feed(static_target) inside the capture, and copy each batch into that tensor."
            )
        if self._rebatch and self._iterator is None and self._batch_size is None:
            self._set_batch_size(choose_batch_size(self._original, source.batch_size))
        read_inputs = functools.partial(self._read_inputs, source, device)
        if self._buffer.can_serve(source):
            self._advance_buffer(read_inputs, self._count_step_batches(source.batch_size))
            return self._draw_from_buffer(source.batch_size)
        inputs = read_inputs() or self._read_next_epoch(read_inputs) or self._raise_exhausted()
        can_buffer = is_batch_first and has_independent_samples(inputs)
        if self._buffer.batches or not (self._needs_buffer and can_buffer):
            return inputs
        self._buffer.push(inputs)
        self._fill_buffer(read_inputs)
        self._read_ahead_count = len(self._buffer.batches) - 1
        # A resumed run continues with the window that the uninterrupted one would have.
        self._advance_buffer(read_inputs, self._offset % len(self._buffer.batches))
        return self._draw_from_buffer(source.batch_size)

    @property
    def can_peek(self) -> bool:
        is_reiterable = not (self._original is None or isinstance(self._original, Iterator))
        return is_reiterable or bool(self._buffer.batches)

    def peek_inputs(self, source: ModelCall, device: torch.device) -> Iterator[Inputs]:
        """Yield up to one epoch, in random order if possible, without advancing this stream."""
        has_position = isinstance(self._original, Iterator) or hasattr(self._original, "state_dict")
        if has_position and self._buffer.batches:
            return iter(_shuffle_batches(self._buffer.batches))
        stream = TargetStream(self._original, self._transform, self._rebatch)
        stream._set_batch_size(self._batch_size)
        read_inputs = functools.partial(stream._read_inputs, source, device)
        if not self._buffer.batches:
            return iter(read_inputs, None)
        stream._fill_buffer(read_inputs)
        return iter(_shuffle_batches(stream._buffer.batches))

    def transform_batch(self, batch: Any, device: torch.device) -> Any:
        if self._transform is None:
            return batch
        with torch.autocast(device.type, enabled=False):
            return self._transform(batch)

    def state_dict(self) -> dict[str, Any]:
        has_position = self._iterator is not None and hasattr(self._batches, "state_dict")
        return {
            # A loader that has to restart does so with a new epoch's order.
            "epoch": self._epoch + (self._iterator is not None and not has_position),
            "loader": self._batches.state_dict() if has_position else None,
            "batch_size": self._batch_size,
            "is_shuffled": self._is_shuffled,
            "offset": self._offset,
            "buffer": list(self._buffer.batches) if has_position else [],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set_batch_size(state["batch_size"])
        self._set_epoch(state["epoch"])
        self._iterator, self._buffer, self._offset = None, ShuffleBuffer(), state["offset"]
        # A position in one order means nothing in another.
        has_position = state["loader"] is not None and state["is_shuffled"] == self._is_shuffled
        if has_position and hasattr(self._batches, "load_state_dict"):
            self._batches.load_state_dict(state["loader"])
            # Starting a loader draws a seed, which the uninterrupted run does not draw here.
            with torch.random.fork_rng(devices=[]):
                self._iterator = iter(self._batches)
            for inputs in state["buffer"]:
                self._buffer.push(inputs)

    def _read_inputs(self, source: ModelCall, device: torch.device) -> Inputs | None:
        """Return the inputs of the epoch's next batch, or None at its end."""
        if self._iterator is None:
            batches = self._batches
            if self._rebatch and isinstance(batches, list | tuple):
                # One order for all epochs, so that the buffer's window has no batch twice.
                batches = _shuffle_batches(batches)
            self._iterator = iter(batches)
        if (batch := next(self._iterator, _END)) is _END:
            return None
        return select_target_inputs(source, self.transform_batch(batch, device))

    def _read_next_epoch(self, read_inputs: _Reader) -> Inputs | None:
        self._iterator = None
        self._set_epoch(self._epoch + 1)
        return read_inputs()

    def _fill_buffer(self, read_inputs: _Reader) -> None:
        while not self._buffer.is_full and (inputs := read_inputs()):
            self._buffer.push(inputs)

    def _count_step_batches(self, source_size: int) -> int:
        """Return how many of the target's batches have as many samples as a step draws."""
        batch_size = get_batch_size(self._buffer.batches[0])
        return source_size // batch_size if is_too_small(batch_size, source_size) else 1

    def _draw_from_buffer(self, source_size: int) -> Inputs:
        self._offset += self._count_step_batches(source_size)
        return self._buffer.draw_inputs(source_size, seed=self._offset)

    def _advance_buffer(self, read_inputs: _Reader, batch_count: int) -> None:
        for _ in range(batch_count):
            inputs = read_inputs() or self._read_next_epoch(read_inputs)
            if inputs is not None:
                self._buffer.push(inputs)
                self._buffer.pop()
            elif self._read_ahead_count <= 0:
                self._raise_exhausted()
            else:
                # An iterator cannot restart, and lasts as many steps as it would unbuffered.
                self._read_ahead_count -= 1
                break
        while self._buffer.is_over_capacity:
            self._buffer.pop()

    def _raise_exhausted(self) -> NoReturn:
        raise RuntimeError(
            f"Expected a batch from the target, {describe_value(self._batches)}, got none: it "
            "is empty, or an iterator that is exhausted. Pass a DataLoader or a list with at "
            "least one batch (drop_last=True drops a single short batch)."
        )

    @property
    def _is_shuffled(self) -> bool:
        return self._rebatch and is_sequential(self._original)

    def _derive_loader(self) -> Any:
        if not self._rebatch:
            return unshare_iterator(self._original)
        # A StatefulDataLoader draws its seed when it is constructed.
        with isolate_random_state(torch.device("cpu")):
            return unshare_iterator(rebuild_loader(self._original, self._batch_size))

    def _set_batch_size(self, batch_size: int | None) -> None:
        if self._rebatch and batch_size != self._batch_size:
            self._batch_size = batch_size
            self._batches = self._derive_loader()
            self._set_epoch(self._epoch)

    def _set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        batch_sampler = getattr(self._batches, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (self._batches, batch_sampler)]
        dataset = getattr(self._batches, "dataset", None)
        for owner in (self._batches, batch_sampler, *samplers, dataset):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)


def _shuffle_batches[Batch](batches: Sequence[Batch]) -> list[Batch]:
    return random.Random(0).sample(list(batches), len(batches))
