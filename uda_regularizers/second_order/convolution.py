"""The second derivative of convolution, as four ordinary convolution kernels."""

from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_saved
from .rule import Formula, FormulaInputs, Gradients, Rule


def _apply_convolution_rule(node: Any) -> tuple[Gradients, Formula]:
    geometry = (
        get_saved(node, "stride"),
        get_saved(node, "padding"),
        get_saved(node, "dilation"),
        get_saved(node, "transposed"),
        get_saved(node, "output_padding"),
        get_saved(node, "groups"),
    )

    def compute_gradients(inputs: FormulaInputs) -> Gradients:
        x, weight = inputs.saved
        x_dot, weight_dot, bias_dot = inputs.tangents
        # Convolution is bilinear, so each factor is replaced by its tangent.
        output_mask = [
            inputs.needs_grad[1] and weight_dot is not None,
            inputs.needs_grad[2] and x_dot is not None,
            False,
        ]
        x_grad = weight_grad = None
        if any(output_mask):
            x_grad, weight_grad, _ = torch.ops.aten.convolution_backward.default(
                inputs.upstream,
                x if x_dot is None else x_dot,
                weight if weight_dot is None else weight_dot,
                None,
                *geometry,
                output_mask,
            )
        terms: list[Tensor] = []
        for pair in ((x_dot, weight), (x, weight_dot)):
            if pair[0] is not None and pair[1] is not None:
                terms.append(torch.convolution(*pair, None if terms else bias_dot, *geometry))
        if not terms:
            terms.append(bias_dot.view(-1, *[1] * (x.ndim - 2)).expand_as(inputs.upstream))
        upstream_grad = terms[0].add_(terms[1]) if len(terms) == 2 else terms[0]
        return (
            upstream_grad,
            x_grad if output_mask[0] else None,
            weight_grad if output_mask[1] else None,
        )

    return (get_saved(node, "input"), get_saved(node, "weight")), compute_gradients


RULES: dict[str, Rule] = {"ConvolutionBackward0": _apply_convolution_rule}
