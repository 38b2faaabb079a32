"""The mixture kernels as differentiable operators, registered with `torch.library`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import is_tracing, mixture_launch


def _register_operator(
    name: str,
    launch: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Register `launch` as a custom operator; return a wrapper that dispatches only when traced.

    At typical batch sizes the dispatcher's Python overhead exceeds the kernel time.
    """
    registered = torch.library.custom_op(f"uda_regularizers::{name}", launch, mutates_args=())
    registered.register_fake(fake)
    registered.register_autograd(backward, setup_context=setup_context)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = launch(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call_operator(*inputs: Any) -> Any:
        if is_tracing() or type(inputs[0]) is not Tensor:
            return registered(*inputs)
        return eager.apply(*inputs) if torch.is_grad_enabled() else launch(*inputs)

    return call_operator


def _unstack(stacked: Tensor, z: Tensor, mean: Tensor) -> list[Tensor]:
    return list(stacked.split_with_sizes([z.shape[0], mean.shape[0], mean.shape[0]]))


def _allocate_stacked(z: Tensor, mean: Tensor) -> Tensor:
    return z.new_empty(z.shape[0] + 2 * mean.shape[0], z.shape[1], dtype=torch.float32)


def _launch_value(
    z: Tensor, mean: Tensor, std: Tensor, num_source: int, skew: Sequence[float]
) -> tuple[Tensor, Tensor]:
    return mixture_launch.compute_values(
        z.contiguous(), mean.contiguous(), std.contiguous(), num_source, skew
    )


def _create_fake_value(
    z: Tensor, mean: Tensor, std: Tensor, num_source: int, skew: Sequence[float]
) -> tuple[Tensor, Tensor]:
    result = z.new_empty(2 if num_source > 0 else z.shape[0], dtype=torch.float32)
    return result, result.new_empty(2 if num_source > 0 else 1, 3, z.shape[0])


def _save_value_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    z, mean, std, *ctx.settings = inputs
    ctx.save_for_backward(z, mean, std, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_value(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return None, None, None, None, None
    z, mean, std, statistics = ctx.saved_tensors
    return (
        *_unstack(_gradient_operator(z, mean, std, upstream, statistics, *ctx.settings), z, mean),
        None,
        None,
    )


def _launch_gradient(
    z: Tensor,
    mean: Tensor,
    std: Tensor,
    upstream: Tensor,
    statistics: Tensor,
    num_source: int,
    skew: Sequence[float],
) -> Tensor:
    inputs = z.contiguous(), mean.contiguous(), std.contiguous()
    return mixture_launch.compute_gradients(upstream, *inputs, statistics, num_source)


def _save_gradient_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[5:]


def _differentiate_gradient(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
    z, mean, std, upstream = ctx.saved_tensors
    stacked, upstream_grad = _curvature_operator(z, mean, std, upstream, direction, *ctx.settings)
    return *_unstack(stacked, z, mean), upstream_grad, None, None, None


def _launch_curvature(
    z: Tensor,
    mean: Tensor,
    std: Tensor,
    upstream: Tensor,
    direction: Tensor,
    num_source: int,
    skew: Sequence[float],
) -> tuple[Tensor, Tensor]:
    inputs = z.contiguous(), mean.contiguous(), std.contiguous()
    direction = direction.contiguous()
    tangent, statistics = mixture_launch.compute_values(*inputs, num_source, skew, direction)
    return mixture_launch.compute_gradients(
        upstream, *inputs, statistics, num_source, direction
    ), tangent


def _reject_third_derivative(ctx: Any, *_: Tensor) -> None:
    raise RuntimeError(
        "The fused mixture kernels support two derivatives, but a third was requested. "
        "Pass fused=False."
    )


_value_operator = _register_operator(
    "mixture_value", _launch_value, _create_fake_value, _save_value_context, _differentiate_value
)
_gradient_operator = _register_operator(
    "mixture_gradient",
    _launch_gradient,
    lambda z, mean, *_: _allocate_stacked(z, mean),
    _save_gradient_context,
    _differentiate_gradient,
)
_curvature_operator = _register_operator(
    "mixture_curvature",
    _launch_curvature,
    lambda z, mean, std, upstream, *_: (
        _allocate_stacked(z, mean),
        upstream.new_empty(upstream.shape),
    ),
    lambda ctx, inputs, output: None,
    _reject_third_derivative,
)


def compute_mixture_value(
    z: Tensor, mean: Tensor, std: Tensor, num_source: int, skew: Sequence[float]
) -> Tensor:
    """Return the log densities, shape `(n,)`, if `num_source` is 0; else both KL divergences."""
    if torch.float64 in (z.dtype, mean.dtype, std.dtype):
        raise TypeError(
            "The fused mixture kernels expect float32, float16 or bfloat16, got float64. "
            "Pass fused=None, which selects the unfused implementation for float64."
        )
    return _value_operator(z, mean, std, num_source, skew)[0]
