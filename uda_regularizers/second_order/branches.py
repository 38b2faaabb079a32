"""Make the backward pass of a repeated forward pass take the first one's ReLU and pooling branches.

A shift of the weights moves some inputs across a kink. The gradient then jumps, which dominates a
finite difference but is no part of the second derivative.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import get_saved, has_unpack_hook, override_saved

# For each node: the saved tensor from which its backward pass selects a branch.
_SELECTORS = {
    "ReluBackward0": "result",
    "LeakyReluBackward0": "self",
    "LeakyReluBackward1": "result",
    "HardtanhBackward0": "self",
    "HardsigmoidBackward0": "self",
    "HardswishBackward0": "self",
    "AbsBackward0": "self",
    "ClampBackward1": "self",
    "ClampMinBackward0": "self",
    "MaxBackward0": "indices",
    "MaxPool2DWithIndicesBackward0": "result1",
    "MaxPool3DWithIndicesBackward0": "result1",
    "AdaptiveMaxPool2DBackward0": "result1",
    "AdaptiveMaxPool3DBackward0": "result1",
}
_HARDSWISH_KINK = 3


class Branches(NamedTuple):
    """The type of a node, and its selector. A ReLU's is stored as a mask, to save memory."""

    node_name: str
    selector: Tensor


class BranchRecord:
    """The branches of one forward pass. Create it before that pass's backward pass.

    A checkpointed node has no saved tensor to replace. If it is a ReLU or a ReLU6, its branches
    are read from its gradients instead.
    """

    def __init__(self, nodes: Iterable[Any]) -> None:
        plain_nodes, checkpointed_nodes = _select_nodes(nodes)
        self._branches = [_read_branches(name, node) for name, node in plain_nodes]
        self._checkpointed_count = len(checkpointed_nodes)
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}
        for index, node in enumerate(checkpointed_nodes):
            node.register_hook(functools.partial(_record_masks, self._masks, index))

    def replay(self, nodes: Iterable[Any]) -> None:
        """Give `nodes` these branches, unless the shift has changed the model's control flow."""
        plain_nodes, checkpointed_nodes = _select_nodes(nodes)
        signature = [(name, get_saved(node, _SELECTORS[name]).shape) for name, node in plain_nodes]
        if signature == [(name, selector.shape) for name, selector in self._branches]:
            for (name, node), branches in zip(plain_nodes, self._branches, strict=True):
                override_saved(node, _SELECTORS[name], _create_override(branches))
        if len(checkpointed_nodes) == self._checkpointed_count:
            for index, masks in self._masks.items():
                checkpointed_nodes[index].register_hook(functools.partial(_apply_masks, *masks))
        self._branches.clear()
        self._masks.clear()


def _select_nodes(nodes: Iterable[Any]) -> tuple[list[tuple[str, Any]], list[Any]]:
    plain_nodes, checkpointed_nodes = [], []
    for node in nodes:
        if (name := type(node).__name__) not in _SELECTORS:
            continue
        if not has_unpack_hook(node, _SELECTORS[name]):
            plain_nodes.append((name, node))
        elif name in ("ReluBackward0", "HardtanhBackward0"):
            checkpointed_nodes.append(node)
    return plain_nodes, checkpointed_nodes


def _read_branches(name: str, node: Any) -> Branches:
    selector = get_saved(node, _SELECTORS[name]).detach()
    return Branches(name, selector.bool() if name == "ReluBackward0" else selector)


def _record_masks(
    masks: dict[int, Any], index: int, results: Sequence[Tensor], upstream: Sequence[Tensor]
) -> None:
    """Store where the node passed its gradient on, and where it had none to show that."""
    if upstream[0] is not None:
        masks[index] = results[0] != 0, upstream[0] == 0


def _apply_masks(
    is_passed: Tensor, is_unknown: Tensor, results: Sequence[Tensor], upstream: Sequence[Tensor]
) -> tuple[Tensor] | None:
    if upstream[0] is None or upstream[0].shape != is_passed.shape:
        return None
    return (results[0].where(is_unknown, upstream[0] * is_passed),)


def _create_override(record: Branches) -> Callable[[Tensor], Tensor]:
    selector = record.selector
    if record.node_name == "ReluBackward0":
        # A conversion from uint8 is vectorized, unlike one from bool.
        return lambda shifted: selector.view(torch.uint8).to(shifted.dtype)
    if record.node_name != "HardswishBackward0":
        return lambda _: selector
    # Between its kinks, hardswish has a second derivative.
    is_inside = selector.abs() < _HARDSWISH_KINK
    return lambda shifted: shifted.where(is_inside & (shifted.abs() < _HARDSWISH_KINK), selector)
