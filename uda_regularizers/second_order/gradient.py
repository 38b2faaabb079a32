"""A first derivative whose backward pass is efficient."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import GraphExecGroup

from ..kernels import should_fuse
from . import activation, attention, convolution, graph, normalization
from .rule import Formula, FormulaInputs, Gradients, Rule

_RULES = activation.RULES | attention.RULES | convolution.RULES | normalization.RULES
_ERROR_NODE_SUFFIXES = ("NotImplemented", "Error")

# Built-in node types whose backward pass has been verified to be differentiable.
_verified_node_types: set[type] = set()


def compute_differentiable_gradient(
    output: Tensor,
    inputs: Sequence[Tensor],
    upstream: Tensor | None = None,
    *,
    names: Mapping[Tensor, str] | None = None,
    fused: bool | None = None,
    nodes: Sequence[Any] | None = None,
) -> tuple[Tensor | None, ...]:
    """Return `torch.autograd.grad(..., create_graph=True, allow_unused=True)`, using `_RULES`.

    Args:
        output: the tensor to differentiate.
        inputs: the tensors with respect to which it is differentiated.
        upstream: the gradient of `output`.
        names: the name of each parameter, for error messages.
        fused: whether to compile the formulas; None selects automatically.
        nodes: the graph of `output`, if the caller has already collected it.

    Raises:
        SecondDerivativeError: if an operator has no second derivative.
    """
    names = names or {}
    nodes = nodes or graph.collect_nodes([output.grad_fn])
    # A checkpointed tensor can be unpacked once per group. Torch's backward pass already unpacks
    # it, so the rules use a separate group.
    group = GraphExecGroup()
    unverified_nodes: list[tuple[Any, Gradients, Gradients]] = []
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            node_type = type(node).__name__
            if node_type in _RULES and activation.PRECONDITIONS.get(node_type, bool)(node):
                rule_hook = functools.partial(_attach_rule, node, _RULES[node_type], group, fused)
                hooks.enter_context(node.register_prehook(_disable_grad))
                hooks.enter_context(node.register_hook(rule_hook))
            elif type(node) not in _verified_node_types and node_type != "AccumulateGrad":
                record_hook = functools.partial(_record_unverified_node, node, unverified_nodes)
                hooks.enter_context(
                    node.register_prehook(
                        lambda _, node=node: graph.reject_unsupported_node(node, names)
                    )
                )
                hooks.enter_context(node.register_hook(record_hook))
        with torch.autocast(output.device.type, enabled=False):
            gradients = torch.autograd.grad(
                output, inputs, upstream, create_graph=True, allow_unused=True
            )
    if unverified_nodes:
        _verify_nodes(unverified_nodes, set(nodes), names)
    return gradients


def _disable_grad(_: Gradients) -> None:
    # Grad mode is thread-local, and the engine resets it for each node, even after an exception.
    torch.set_grad_enabled(False)


def _attach_rule(
    node: Any,
    rule: Rule,
    group: GraphExecGroup,
    fused: bool | None,
    gradients: Gradients,
    upstream: Gradients,
) -> Gradients | None:
    if upstream[0] is None or all(gradient is None for gradient in gradients):
        torch.set_grad_enabled(True)
        return None
    with group:
        saved_or_deferred, formula = rule(node)
    saved = [item() if callable(item) else item for item in saved_or_deferred]
    torch.set_grad_enabled(True)
    return _PrecomputedBackward.apply(
        formula, should_fuse(upstream[0], fused), gradients, upstream[0], *saved
    )


class _PrecomputedBackward(torch.autograd.Function):
    """The graph node of a backward pass that has already run. Its derivative is `formula`."""

    @staticmethod
    def forward(
        ctx: Any, formula: Formula, fused: bool, gradients: Gradients, *tensors: Tensor | None
    ) -> Gradients:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.formula, ctx.fused = formula, fused
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Gradients:
        if torch.is_grad_enabled():
            raise graph.SecondDerivativeError(
                "The exact gradient penalty is differentiable once, but its backward pass ran with "
                "create_graph=True. For higher orders use functional.with_gradient_penalty."
            )
        upstream, *saved = ctx.saved_tensors
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        inputs = FormulaInputs(upstream, saved, tangents, ctx.needs_input_grad[3:], ctx.fused)
        return None, None, None, *ctx.formula(inputs)


def _record_unverified_node(
    node: Any, unverified_nodes: list[Any], gradients: Gradients, upstream: Gradients
) -> None:
    unverified_nodes.append((node, gradients, upstream))


def _verify_nodes(
    unverified_nodes: list[tuple[Any, Gradients, Gradients]],
    forward_nodes: set[Any],
    names: Mapping[Tensor, str],
) -> None:
    """Raise if a node's backward pass recorded no graph, or a graph with an error node."""
    for node, gradients, upstream in unverified_nodes:
        results = [tensor for tensor in gradients if tensor is not None]
        differentiable_upstream = [
            tensor for tensor in upstream if tensor is not None and tensor.requires_grad
        ]
        if not results:
            continue
        stop = _SetUnion(forward_nodes, {tensor.grad_fn for tensor in differentiable_upstream})
        new_nodes = graph.collect_nodes([tensor.grad_fn for tensor in results], stop)
        is_custom = isinstance(node, BackwardCFunction)
        is_detached = (
            is_custom
            and differentiable_upstream
            and not any(tensor.requires_grad for tensor in results)
        )
        if is_detached or any(
            new_node.name().endswith(_ERROR_NODE_SUFFIXES) for new_node in new_nodes
        ):
            raise graph.create_unsupported_error(node, names)
        if differentiable_upstream and not is_custom and type(node).__name__ != "CopySlices":
            _verified_node_types.add(type(node))


class _SetUnion:
    """A view of the union of sets, which avoids copying the large set for each node."""

    def __init__(self, *sets: set[Any]) -> None:
        self._sets = sets

    def __contains__(self, item: object) -> bool:
        return any(item in members for members in self._sets)
