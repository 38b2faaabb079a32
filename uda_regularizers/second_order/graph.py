"""Autograd graph traversal, and errors for nodes that have no second derivative."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_output_dtype, has_unpack_hook

_FINITE_DIFFERENCE_HINT = 'GradientPenalty(method="finite_difference") through attach'
_UNSUPPORTED_NODES = {
    "CompiledFunctionBackward": (
        "torch.compile cannot differentiate a compiled graph twice",
        "Run the model uncompiled",
    ),
    "SyncBatchNormBackward": ("SyncBatchNorm has no second derivative", "Use BatchNorm"),
    "CudnnRnnBackward0": (
        "cuDNN's recurrent layers have no second derivative",
        "Run that layer under torch.backends.cudnn.flags(enabled=False)",
    ),
}


class SecondDerivativeError(RuntimeError):
    """Raised when the gradient penalty needs a derivative that is not available.

    The causes are an operator without a second derivative under the exact method, reentrant
    activation checkpointing, and `create_graph=True` in the backward pass of the penalized loss.
    For an operator, the message names the nearest layer and a remedy.

    >>> issubclass(SecondDerivativeError, RuntimeError)
    True
    """


def collect_nodes(roots: Iterable[Any], stop: Container[Any] = ()) -> list[Any]:
    """Return the nodes reachable from `roots` without entering `stop`, in breadth-first order."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None and root not in stop]
    visited_nodes = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in visited_nodes and child not in stop:
                visited_nodes.add(child)
                nodes.append(child)
    return nodes


def get_leaf_tensors(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def has_dtype(nodes: Iterable[Any], *dtypes: torch.dtype) -> bool:
    """Return whether a gradient has one of `dtypes`, judging by casts and parameters."""
    return any(
        get_output_dtype(node) in dtypes
        for node in nodes
        if type(node).__name__ in ("ToCopyBackward0", "AccumulateGrad", "CompiledFunctionBackward")
    )


def has_checkpointed_batch_norm(nodes: Iterable[Any]) -> bool:
    """Return whether the backward pass may recompute a batch norm, as checkpointing does."""
    return any(
        has_unpack_hook(node, "input")
        for node in nodes
        if type(node).__name__.endswith("BatchNormBackward0")
    )


def reject_reentrant_checkpoints(nodes: Iterable[Any]) -> None:
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes):
        raise SecondDerivativeError(
            "The gradient penalty does not support reentrant activation checkpointing. "
            "Pass use_reentrant=False (in timm: timm.layers.set_reentrant_ckpt(False))."
        )


def reject_unsupported_node(node: Any, names: Mapping[Tensor, str]) -> None:
    if type(node).__name__ in _UNSUPPORTED_NODES:
        raise _create_error(node, names, *_UNSUPPORTED_NODES[type(node).__name__])


def create_unsupported_error(node: Any, names: Mapping[Tensor, str]) -> SecondDerivativeError:
    cause = f"{type(node).__name__} has no second derivative"
    return _create_error(
        node, names, cause, "Write that operator with differentiable torch operations"
    )


def _create_error(
    node: Any, names: Mapping[Tensor, str], cause: str, remedy: str
) -> SecondDerivativeError:
    # A node has no reference to its module, so use the name of the nearest parameter.
    parameter_name = next(
        (names[leaf] for leaf in get_leaf_tensors(collect_nodes([node])) if leaf in names), None
    )
    layer_name = parameter_name and (parameter_name.rpartition(".")[0] or parameter_name)
    location = f", in or just after layer '{layer_name}'" if layer_name else ""
    return SecondDerivativeError(
        f"The exact gradient penalty differentiates the model twice, but {cause}{location}. "
        f"{remedy}, or use {_FINITE_DIFFERENCE_HINT}."
    )
