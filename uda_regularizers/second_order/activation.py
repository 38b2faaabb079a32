"""The second derivatives of activations.

For piecewise linear activations, torch either backpropagates a tensor of zeros through the model
or has no second derivative.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_saved
from ..kernels import compile_formula
from ..precision import promote_to_float32
from .rule import Formula, FormulaInputs, Gradients, Rule

aten = torch.ops.aten


def _create_piecewise_linear_rule(
    backward: Callable[..., Tensor], tensor_name: str, *argument_names: str
) -> Rule:
    def apply_rule(node: Any) -> tuple[Gradients, Formula]:
        arguments = [get_saved(node, name) for name in argument_names]

        def compute_gradients(inputs: FormulaInputs) -> Gradients:
            return backward(inputs.tangents[0], inputs.saved[0], *arguments), None

        return (get_saved(node, tensor_name).detach(),), compute_gradients

    return apply_rule


def compute_silu_curvature(x: Tensor, upstream: Tensor, x_dot: Tensor) -> tuple[Tensor, Tensor]:
    promoted = promote_to_float32(x)
    gate = promoted.sigmoid()
    x_grad = aten.sigmoid_backward((promoted + 2).addcmul_(promoted, gate, value=-2), gate)
    return aten.silu_backward(x_dot, x), x_grad.mul_(x_dot).mul_(upstream).to(x.dtype)


def compute_gelu_curvature(x: Tensor, upstream: Tensor, x_dot: Tensor) -> tuple[Tensor, Tensor]:
    promoted = promote_to_float32(x)
    # The second derivative is pdf(x) (2 - x^2). With e = 1 - x^2 / 2, a multiple of e exp(e).
    exponent = torch.addcmul(promoted.new_ones(()), promoted, promoted, value=-0.5)
    x_grad = exponent.exp().mul_(exponent).mul_(x_dot).mul_(upstream)
    x_grad.mul_(math.sqrt(2 / math.pi) / math.e)
    return aten.gelu_backward(x_dot, x), x_grad.to(x.dtype)


def compute_hardswish_curvature(
    x: Tensor, upstream: Tensor, x_dot: Tensor
) -> tuple[Tensor, Tensor]:
    x_grad = aten.hardtanh_backward(x_dot, x, -3, 3).mul_(upstream).div_(3)
    return aten.hardswish_backward(x_dot, x), x_grad


def _create_smooth_rule(compute_curvature: Callable[..., tuple[Tensor, Tensor]]) -> Rule:
    def compute_gradients(inputs: FormulaInputs) -> Gradients:
        tensors = inputs.saved[0], inputs.upstream, inputs.tangents[0]
        if not inputs.fused:
            return compute_curvature(*tensors)
        # Flatten in the memory order of `x`, so one compiled graph handles every rank and layout.
        x = tensors[0]
        order = sorted(range(x.ndim), key=lambda dim: -x.stride(dim))
        results = compile_formula(compute_curvature, True)(
            *(tensor.permute(order).reshape(-1).detach() for tensor in tensors)
        )
        inverse_order = [order.index(dim) for dim in range(x.ndim)]
        return [
            flat.view([x.shape[dim] for dim in order]).permute(inverse_order) for flat in results
        ]

    return lambda node: ((get_saved(node, "self"),), compute_gradients)


RULES: dict[str, Rule] = {
    "ReluBackward0": _create_piecewise_linear_rule(
        lambda x_dot, result: aten.threshold_backward.default(x_dot, result, 0), "result"
    ),
    "HardtanhBackward0": _create_piecewise_linear_rule(
        aten.hardtanh_backward, "self", "min_val", "max_val"
    ),
    "HardsigmoidBackward0": _create_piecewise_linear_rule(aten.hardsigmoid_backward, "self"),
    "HardswishBackward0": _create_smooth_rule(compute_hardswish_curvature),
    "SiluBackward0": _create_smooth_rule(compute_silu_curvature),
    "GeluBackward0": _create_smooth_rule(compute_gelu_curvature),
}

PRECONDITIONS: dict[str, Callable[[Any], bool]] = {
    "GeluBackward0": lambda node: get_saved(node, "approximate") == "none"
}
