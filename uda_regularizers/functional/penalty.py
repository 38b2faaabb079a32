"""Squared norms over many tensors, and the gradient penalty as a function transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import validation
from .._torch_compat import foreach_mul, foreach_norm, foreach_sub, tree_leaves
from ..kernels import is_transform_active
from ..precision import promote_to_float32

# The backward pass holds two copies of a group, and a larger group is no faster on a CPU.
_CPU_GROUP_SIZE = 4


def squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum of the squared elements of all `tensors`, using multi-tensor operations.

    Args:
        tensors: tensors of any shapes, on one device.

    Returns:
        The scalar sum_i ‖tensors_i‖^2, in float32 or wider.

    Raises:
        ValueError: if `tensors` is empty.

    >>> squared_norm([torch.ones(2), torch.full((1,), 3.0)])
    tensor(11.)
    """
    tensors = [promote_to_float32(tensor) for tensor in tensors]
    if not tensors:
        raise ValueError("Expected at least one tensor, got an empty sequence.")
    if is_transform_active(*tensors):
        return torch.stack([tensor.square().sum() for tensor in tensors]).sum()
    if not tensors[0].is_cpu:
        return _SquaredNorm.apply(*tensors)
    starts = range(0, len(tensors), _CPU_GROUP_SIZE)
    return torch.stack(
        [_SquaredNorm.apply(*tensors[i : i + _CPU_GROUP_SIZE]) for i in starts]
    ).sum()


def squared_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the squared Euclidean distance between two sequences of tensors.

    Args:
        first: tensors of any shapes, on one device; at least one.
        second: tensors with the same shapes as `first`, in the same order.

    Returns:
        The scalar sum_i ‖first_i - second_i‖^2, in float32 or wider.

    Raises:
        ValueError: if the lengths or shapes of `first` and `second` differ.

    >>> squared_distance([torch.ones(4)], [torch.full((4,), 3.0)])
    tensor(16.)
    """
    shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (first, second)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"Expected first and second to have equal shapes, got {shapes[0]} and {shapes[1]}."
        )
    if is_transform_active(*first, *second):
        return squared_norm([a - b for a, b in zip(first, second, strict=True)])
    return squared_norm(foreach_sub(list(first), list(second)))


def with_gradient_penalty(loss_fn: Callable[..., Tensor], weight: float) -> Callable[..., Tensor]:
    """Add a gradient penalty to a loss function, for `torch.func` training loops.

    Args:
        loss_fn: a scalar loss `L(parameters, *args, **kwargs)`; `parameters` is a tensor pytree.
        weight: the penalty's coefficient.

    Returns:
        A function with the same signature that computes `L + weight * |dL/dparameters|^2`, or
        `loss_fn` itself if `weight` is 0.

    Raises:
        TypeError: if `weight` is not a number.
        ValueError: if `weight` is negative or not finite.

    >>> objective = with_gradient_penalty(lambda w: (w["a"] ** 2).sum(), weight=0.5)
    >>> torch.func.grad(objective)({"a": torch.ones(1)})
    {'a': tensor([6.])}
    """
    weight = validation.validate_non_negative("weight", weight)

    def compute_penalized_loss(parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
        gradients, loss = torch.func.grad_and_value(loss_fn)(parameters, *args, **kwargs)
        return loss + weight * squared_norm(tree_leaves(gradients))

    return compute_penalized_loss if weight else loss_fn


class _SquaredNorm(torch.autograd.Function):
    """The squared norm, without the singularity at zero of autograd's `norm().square()`."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.stack(foreach_norm(tensors)).square().sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return tuple(2 * upstream * tensor for tensor in ctx.saved_tensors)
        return tuple(foreach_mul(ctx.saved_tensors, 2 * upstream))
