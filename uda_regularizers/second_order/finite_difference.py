"""The gradient of the penalized loss, g + 2 weight H g, by a finite difference of gradients.

H g is approximated by (g' - g) / e, where g' is the gradient at w + e g and e = radius / |g|. The
model can be run again, but the user's loss cannot. The graph is therefore detached at the model's
outputs, and the loss's shifted gradient comes from a Hessian-vector product on its small subgraph.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_compat import foreach_add_, foreach_mul, foreach_mul_, foreach_sub
from ..functional import squared_norm
from . import graph
from .branches import BranchRecord
from .gradient import compute_differentiable_gradient

Gradients = dict[Tensor, Tensor]


class Replay(NamedTuple):
    """A repeatable forward pass whose outputs were detached from the graph."""

    inputs: Sequence[Tensor]
    """The inputs that require a gradient, as they appear in the model's graph."""
    outputs: Sequence[Tensor]
    """The outputs, attached to the model's graph."""
    detached_outputs: Sequence[Tensor]
    """One leaf tensor per output, from which the loss is computed."""
    run: Callable[[], Sequence[Tensor]]
    """Recomputes `outputs` with the same inputs and random numbers."""


def compute_finite_difference_penalty(
    loss: Tensor,
    parameters: Sequence[Tensor],
    replays: Sequence[Replay],
    weight: float,
    radius: float,
    scale: Tensor | None,
    average: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None,
) -> tuple[Tensor, Tensor]:
    """Return |g|^2 and the penalized loss, whose backward pass returns precomputed gradients."""
    detached_outputs = [leaf for replay in replays for leaf in replay.detached_outputs]
    outputs = [output for replay in replays for output in replay.outputs]
    inputs = list(dict.fromkeys(tensor for replay in replays for tensor in replay.inputs))
    boundary = {tensor.grad_fn for tensor in inputs}
    model_nodes = graph.collect_nodes([output.grad_fn for output in outputs], boundary)
    model_leaves = list(dict.fromkeys([*graph.get_leaf_tensors(model_nodes), *inputs]))
    branches = BranchRecord(model_nodes)
    loss_leaves = graph.get_leaf_tensors(graph.collect_nodes([loss.grad_fn]))

    upstream = None if scale is None else scale.to(loss.dtype, copy=True).expand_as(loss)
    loss_gradients = _map_by_leaf(
        loss_leaves, compute_differentiable_gradient(loss, loss_leaves, upstream)
    )
    base_gradients = _backpropagate_model(outputs, detached_outputs, loss_gradients, model_leaves)
    active_parameters = [parameter for parameter in parameters if parameter in base_gradients]
    if not active_parameters:
        raise ValueError("Expected the loss to depend on the model's parameters, but it uses none.")
    direction: Sequence[Tensor] = [base_gradients[parameter] for parameter in active_parameters]
    if average is not None:
        direction = average(direction)
    scaled_norm = squared_norm(direction)
    gradient_norm = scaled_norm.sqrt()
    step_size = torch.where(gradient_norm > 0, radius / gradient_norm, 0.0)

    shifted_parameters = foreach_mul(list(direction), step_size)
    displacements = {
        parameter: displacement.clone()
        for parameter, displacement in zip(active_parameters, shifted_parameters, strict=True)
        if parameter in loss_gradients
    }
    foreach_add_(shifted_parameters, [parameter.detach() for parameter in active_parameters])
    with swap_data(active_parameters, shifted_parameters):
        new_outputs = [output for replay in replays for output in replay.run()]
        new_nodes = graph.collect_nodes([output.grad_fn for output in new_outputs], boundary)
        branches.replay(new_nodes)
        for leaf, output in zip(detached_outputs, new_outputs, strict=True):
            displacements[leaf] = output.detach() - leaf.detach()
        shifted_gradients = _backpropagate_model(
            new_outputs,
            detached_outputs,
            _extrapolate_gradients(loss_gradients, displacements),
            model_leaves,
        )
    del shifted_parameters

    inverse_scale = 1.0 if scale is None else 1 / scale
    norm = scaled_norm * inverse_scale**2
    # Gradients may alias each other, so neither input list is modified in place.
    leaves = list(base_gradients)
    gradients = foreach_sub(
        [shifted_gradients.pop(leaf) for leaf in leaves], list(base_gradients.values())
    )
    foreach_mul_(gradients, 2 * weight * gradient_norm * inverse_scale / radius)
    foreach_add_(gradients, list(base_gradients.values()))
    value = torch.add(loss.detach(), norm, alpha=weight)
    return norm, _PrecomputedGradients.apply(value, gradients, inverse_scale, *leaves)


@contextlib.contextmanager
def swap_data(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Temporarily set the `.data` of `tensors` to `values`, without writing to their storage."""
    originals = [tensor.data for tensor in tensors]
    try:
        torch.clear_autocast_cache()
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
        torch.clear_autocast_cache()


def _map_by_leaf(leaves: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Gradients:
    return {
        leaf: gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None
    }


def _compute_vjp(pairs: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]) -> Gradients:
    """Return the gradients of `leaves`, given `(tensor, upstream gradient)` pairs."""
    if not pairs:
        return {}
    tensors, upstream = zip(*pairs, strict=True)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return _map_by_leaf(
            leaves, torch.autograd.grad(tensors, leaves, upstream, allow_unused=True)
        )


def _accumulate_gradients(gradients: Gradients, addends: Gradients) -> Gradients:
    for leaf, gradient in addends.items():
        gradients[leaf] = gradients[leaf] + gradient if leaf in gradients else gradient
    return gradients


def _backpropagate_model(
    outputs: Sequence[Tensor],
    detached_outputs: Sequence[Tensor],
    loss_gradients: Gradients,
    leaves: list[Tensor],
) -> Gradients:
    """Return `loss_gradients` with those of `detached_outputs` backpropagated to `leaves`."""
    remaining = {leaf: gradient.detach() for leaf, gradient in loss_gradients.items()}
    output_pairs = zip(outputs, detached_outputs, strict=True)
    pairs = [(output, remaining.pop(leaf)) for output, leaf in output_pairs if leaf in remaining]
    return _accumulate_gradients(_compute_vjp(pairs, leaves), remaining)


def _extrapolate_gradients(loss_gradients: Gradients, displacements: Gradients) -> Gradients:
    """Return `loss_gradients` after the leaves move by `displacements`, to first order."""
    nonlinear_leaves = [
        leaf
        for leaf in displacements
        if leaf in loss_gradients and loss_gradients[leaf].requires_grad
    ]
    increments = _compute_vjp(
        [(loss_gradients[leaf], displacements[leaf]) for leaf in nonlinear_leaves],
        list(loss_gradients),
    )
    return _accumulate_gradients(
        {leaf: gradient.detach() for leaf, gradient in loss_gradients.items()}, increments
    )


class _PrecomputedGradients(torch.autograd.Function):
    """Returns `value`; its gradients with respect to `leaves` are `factor * gradients`."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, gradients: list[Tensor], factor: Tensor | float, *leaves: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise graph.SecondDerivativeError(
                "The finite-difference penalty is differentiable once, but its backward pass ran "
                "with create_graph=True."
            )
        factor = upstream.reshape(()) * ctx.factor
        return None, None, None, *foreach_mul(ctx.saved_tensors, factor)
