"""The second derivatives of batch, group and layer norm, from one formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_saved
from ..kernels import compile_formula
from ..precision import promote_to_float32
from .rule import Formula, FormulaInputs, Gradients, Rule


def compute_normalization_curvature(
    x: Tensor,
    upstream: Tensor,
    x_dot: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    weight_dot: Tensor,
    bias_dot: Tensor,
    inner_dims: tuple[int, ...],
    group_dims: tuple[int, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `upstream`, `x` and `weight` for a normalization layer.

    The layer is y = weight * (x - mean) * inverse_std + bias. Its statistics reduce `inner_dims`,
    along which `weight` is constant, and `group_dims`, along which it varies. The first two results
    are linear in `x`, `upstream` and `x_dot`, so a few reductions give their coefficients.
    """
    dtype = x.dtype
    x, upstream, x_dot = (
        promote_to_float32(x),
        promote_to_float32(upstream),
        promote_to_float32(x_dot),
    )

    def average_inner(tensor: Tensor) -> Tensor:
        return tensor.mean(inner_dims, keepdim=True) if inner_dims else tensor

    def average_group(tensor: Tensor) -> Tensor:
        return tensor.mean(group_dims, keepdim=True) if group_dims else tensor

    centred = x - mean
    x_dot_mean, x_dot_slope = average_inner(x_dot), average_inner(x_dot * centred)
    upstream_mean, upstream_slope = average_inner(upstream), average_inner(upstream * centred)
    cross_moment = average_inner(x_dot * upstream)

    precision = inverse_std * inverse_std
    x_dot_mean, x_dot_slope = average_group(x_dot_mean), average_group(x_dot_slope) * precision
    # The mean of x_dot * upstream, after removing the constant and linear components of x_dot.
    cross_moment = torch.addcmul(cross_moment, upstream_mean, x_dot_mean, value=-1).addcmul_(
        upstream_slope, x_dot_slope, value=-1
    )
    weighted_slope = average_group(weight * upstream_slope) * precision
    mixed_weight = torch.addcmul(weight_dot, weight, x_dot_slope, value=-1) * inverse_std
    scale = weight * inverse_std

    upstream_grad = torch.addcmul(
        torch.addcmul(bias_dot, scale, x_dot_mean, value=-1), centred, mixed_weight
    )
    upstream_grad.addcmul_(x_dot, scale)

    x_dot_coefficient = -weighted_slope * inverse_std
    x_coefficient = (
        -(average_group(scale * cross_moment) + average_group(mixed_weight * upstream_slope))
        * precision
    )
    x_coefficient = x_coefficient - x_dot_coefficient * x_dot_slope
    constant = -average_group(mixed_weight * upstream_mean) - x_dot_coefficient * x_dot_mean
    # Reusing `centred` saves an allocation in eager mode, but would split the compiled form.
    output_buffer = None if torch.compiler.is_compiling() else centred
    x_grad = torch.addcmul(constant, centred, x_coefficient, out=output_buffer)
    x_grad.addcmul_(upstream, mixed_weight).addcmul_(x_dot, x_dot_coefficient)

    weight_grad = (cross_moment * inverse_std).sum_to_size(weight.shape) * (
        x.numel() // cross_moment.numel()
    )
    return upstream_grad.to(dtype), x_grad.to(dtype), weight_grad


def _build_formula(
    x: Tensor,
    weight: Tensor | None,
    statistics: tuple[Tensor, Tensor],
    shape: tuple[int, ...],
    inner_dims: tuple[int, ...],
    group_dims: tuple[int, ...],
    weight_dims: tuple[int, ...],
) -> tuple[Gradients, Formula]:
    """Return the tensors to save and the formula, for a layer that normalizes `x` as `shape`."""
    weight_shape = [size if dim in weight_dims else 1 for dim, size in enumerate(shape)]
    statistic_shape = [
        1 if dim in inner_dims + group_dims else size for dim, size in enumerate(shape)
    ]

    def compute_gradients(inputs: FormulaInputs) -> Gradients:
        x, weight, mean, inverse_std = inputs.saved
        x_dot, weight_dot, bias_dot = inputs.tangents
        activations = x, inputs.upstream, torch.zeros_like(x) if x_dot is None else x_dot
        mean, inverse_std = (
            promote_to_float32(tensor).reshape(statistic_shape) for tensor in (mean, inverse_std)
        )
        affine_tensors = [
            mean.new_full(weight_shape, default)
            if tensor is None
            else tensor.to(mean.dtype).reshape(weight_shape)
            for tensor, default in ((weight, 1.0), (weight_dot, 0.0), (bias_dot, 0.0))
        ]
        arguments = [
            *(tensor.reshape(shape) for tensor in activations),
            mean,
            inverse_std,
            *affine_tensors,
        ]
        upstream_grad, x_grad, weight_grad = compile_formula(
            compute_normalization_curvature, inputs.fused
        )(*(tensor.detach() for tensor in arguments), inner_dims, group_dims)
        return (
            upstream_grad.reshape(x.shape),
            x_grad.reshape(x.shape),
            None if weight is None else weight_grad.reshape(weight.shape),
            None,
            None,
        )

    return (x, weight, *statistics), compute_gradients


def _get_statistics(node: Any) -> tuple[Tensor, Tensor]:
    return get_saved(node, "result1").detach(), get_saved(node, "result2").detach()


def _create_batch_norm_rule(get_epsilon: Callable[[Any], float]) -> Rule:
    def apply_rule(node: Any) -> tuple[Gradients, Formula]:
        x, weight = get_saved(node, "input"), get_saved(node, "weight")
        if not get_saved(node, "training"):
            inverse_std = (
                promote_to_float32(get_saved(node, "running_var")) + get_epsilon(node)
            ).rsqrt()
            return (
                x,
                weight,
                get_saved(node, "running_mean"),
                inverse_std,
            ), _compute_frozen_batch_norm_curvature
        shape = (*x.shape[:2], x.shape[2:].numel())
        return _build_formula(x, weight, _get_statistics(node), shape, (0, 2), (), weight_dims=(1,))

    return apply_rule


def _compute_frozen_batch_norm_curvature(inputs: FormulaInputs) -> Gradients:
    """Return the gradients for eval-mode batch norm, which is bilinear in `x` and `weight`."""
    x, weight, mean, inverse_std = inputs.saved
    x_dot, weight_dot, bias_dot = inputs.tangents
    channel_shape = (-1, *[1] * (x.ndim - 2))
    offset = torch.zeros_like(inverse_std) if bias_dot is None else bias_dot
    x_grad = weight_grad = None
    if weight_dot is None:
        upstream_grad = offset.view(channel_shape).expand_as(x)
    else:
        slope = (weight_dot * inverse_std).view(channel_shape)
        upstream_grad = torch.addcmul(
            offset.view(channel_shape) - mean.view(channel_shape) * slope, x, slope
        )
        x_grad = inputs.upstream * slope
    if x_dot is not None:
        scale = inverse_std if weight is None else weight * inverse_std
        upstream_grad = torch.addcmul(upstream_grad, x_dot, scale.view(channel_shape))
        if inputs.needs_grad[2]:
            reduced_dims = [0, *range(2, x.ndim)]
            weight_grad = (x_dot * inputs.upstream).sum(
                reduced_dims, dtype=scale.dtype
            ) * inverse_std
    return upstream_grad, x_grad, weight_grad, None, None


def _apply_group_norm_rule(node: Any) -> tuple[Gradients, Formula]:
    group_count = get_saved(node, "group")
    shape = (
        get_saved(node, "N"),
        group_count,
        get_saved(node, "C") // group_count,
        get_saved(node, "HxW"),
    )
    x, weight = get_saved(node, "input"), get_saved(node, "weight")
    return _build_formula(x, weight, _get_statistics(node), shape, (3,), (2,), weight_dims=(1, 2))


def _apply_layer_norm_rule(node: Any) -> tuple[Gradients, Formula]:
    x, weight = get_saved(node, "input"), get_saved(node, "weight")
    feature_count = torch.Size(get_saved(node, "normalized_shape")).numel()
    shape = (x.numel() // feature_count, feature_count)
    return _build_formula(x, weight, _get_statistics(node), shape, (), (1,), weight_dims=(1,))


RULES: dict[str, Rule] = {
    "NativeBatchNormBackward0": _create_batch_norm_rule(lambda node: get_saved(node, "eps")),
    "CudnnBatchNormBackward0": _create_batch_norm_rule(lambda node: get_saved(node, "epsilon")),
    "NativeGroupNormBackward0": _apply_group_norm_rule,
    "NativeLayerNormBackward0": _apply_layer_norm_rule,
}
