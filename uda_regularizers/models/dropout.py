"""Recover the input of the dropout layer that precedes the head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._torch_compat import get_view_base
from .heads import Head, get_running_modules
from .hooks import HookSet

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class DropoutTracker:
    """Records the inputs of dropout: aligning its outputs would align their random zeros."""

    def __init__(self, model: nn.Module, heads: Sequence[Head], hooks: HookSet) -> None:
        self._inputs_and_outputs: list[tuple[Tensor, Tensor]] = []
        self._pending_input: Tensor | None = None
        self._pooled_features: Tensor | None = None
        for parent in model.modules():
            children = [item for child in parent.children() for item in get_running_modules(child)]
            if not any(head in children for head in heads):
                continue
            dropouts = [child for child in children if isinstance(child, _DROPOUTS)]
            for dropout in dropouts:
                if dropout.p > 0:
                    hooks.add_pre_hook(dropout, self._record_input)
                    hooks.add_post_hook(dropout, self._record_output)
            # timm's older models call F.dropout on the output of one of these.
            if not dropouts and getattr(parent, "drop_rate", None):
                for name in ("global_pool", "flatten"):
                    if isinstance(getattr(parent, name, None), nn.Module):
                        hooks.add_post_hook(getattr(parent, name), self._record_pooled_features)

    def undo_dropout(self, head_input: Tensor) -> Tensor:
        """Return the tensor from which dropout computed `head_input`, or else `head_input`."""
        for dropout_input, dropout_output in self._inputs_and_outputs:
            if dropout_output is head_input or dropout_output is get_view_base(head_input):
                return dropout_input.reshape(head_input.shape)
        if self._pooled_features is not None and self._pooled_features.shape == head_input.shape:
            return self._pooled_features
        return head_input

    def clear(self) -> None:
        self._inputs_and_outputs, self._pending_input, self._pooled_features = [], None, None

    def _record_input(self, args: tuple[Any, ...]) -> Tensor | None:
        if not args:
            return None
        self._pending_input = args[0]
        return args[0].clone()  # The dropout may be in place.

    def _record_output(self, args: tuple[Any, ...], output: Tensor) -> None:
        if self._pending_input is not None:
            self._inputs_and_outputs.append((self._pending_input, output))
            self._pending_input = None

    def _record_pooled_features(self, args: tuple[Any, ...], output: Tensor) -> None:
        self._pooled_features = output
