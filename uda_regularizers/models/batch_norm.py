"""The statistics with which batch norm normalizes a separate target pass.

With source statistics, the pass uses the running statistics as eval mode does, and only the source
updates them. With target statistics, the pass uses its own batch, and both domains update them.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._torch_compat import BatchNorm, get_next_sequence_number, get_running_sequence_number
from .hooks import HookSet
from .modes import override_attributes, preserve_buffers

BATCH_NORM_MODES = ("auto", "source", "target")

# The statistics of a smaller batch are too noisy, unless the source's batches are as small.
_MIN_BATCH_SIZE = 8
# More passes than one backward pass can reach in practice.
_MAX_TRACKED_PASSES = 256


def find_batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


@contextlib.contextmanager
def freeze_running_statistics(model: nn.Module) -> Iterator[None]:
    """Keep the running statistics constant, even for passes inside the context that read them."""
    with preserve_buffers(model), override_attributes(find_batch_norms(model), {"momentum": 0.0}):
        yield


class BatchNormPolicy:
    """Sets the batch-norm layers for each pass, and again when checkpointing recomputes it.

    Args:
        model: The user's module.
        mode: One of `BATCH_NORM_MODES`. With "auto" the regularizers choose.
    """

    def __init__(self, model: nn.Module, mode: str = "auto") -> None:
        self._layers, self._mode = find_batch_norms(model), mode
        self._is_synchronized = any(isinstance(layer, nn.SyncBatchNorm) for layer in self._layers)
        self._passes = collections.deque[tuple[range, dict[str, Any]]](maxlen=_MAX_TRACKED_PASSES)
        self._recomputation = contextlib.ExitStack()
        self._hooks = HookSet(_is_recomputing)

    def choose_overrides(
        self, prefers_source: bool, source_size: int, target_size: int, is_view: bool
    ) -> dict[str, Any]:
        """Return the layers' attributes for a pass. A view or a teacher updates no statistics."""
        uses_source = prefers_source if self._mode == "auto" else self._mode == "source"
        # Ranks with different batch sizes must agree on whether SyncBatchNorm communicates.
        if not self._is_synchronized:
            uses_source |= target_size < max(2, min(_MIN_BATCH_SIZE, source_size))
        if uses_source:
            return {"training": False}
        return {"momentum": 0.0} if is_view else {}

    @contextlib.contextmanager
    def apply_overrides(self, overrides: dict[str, Any]) -> Iterator[None]:
        """Run one pass with the result of `choose_overrides`."""
        if not (overrides and self._layers):
            yield
            return
        if not self._passes:
            self._add_recomputation_hooks(self._layers)
        first_node = get_next_sequence_number()
        try:
            with override_attributes(self._layers, overrides):
                yield
        finally:
            self._passes.appendleft((range(first_node, get_next_sequence_number()), overrides))

    def close(self) -> None:
        """Remove the hooks."""
        self._hooks.remove()

    def _add_recomputation_hooks(self, layers: Sequence[nn.Module]) -> None:
        for layer in layers:
            self._hooks.add_pre_hook(layer, functools.partial(self._start_recomputation, layer))
            self._hooks.add_post_hook(
                layer, lambda *_: self._recomputation.close(), always_call=True
            )

    def _start_recomputation(self, layer: nn.Module, _: object) -> None:
        """The autograd node that asks for a recomputation identifies its forward pass."""
        node = get_running_sequence_number()
        for nodes, overrides in self._passes:
            if node in nodes:
                self._recomputation.enter_context(override_attributes([layer], overrides))
                return


def _is_recomputing() -> bool:
    return not torch.compiler.is_compiling() and get_running_sequence_number() is not None
