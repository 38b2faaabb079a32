"""The second derivative of fused scaled dot-product attention, which torch lacks."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import GraphExecGroup

from .._torch_compat import get_saved, softmax_backward
from ..kernels import compile_formula
from ..precision import promote_to_float32
from .rule import Formula, FormulaInputs, Gradients, Rule, Saved

_ALIGNMENT = 8


def compute_softmax_curvature(
    scores: Tensor,
    scores_dot: Tensor,
    upstream: Tensor,
    upstream_dot: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the attention weights, their tangent, the gradient of `scores`, and its tangent.

    The weights are `dropout_mask * softmax(scores + bias)`.
    """
    dtype = scores.dtype
    scores, scores_dot, upstream, upstream_dot = (
        promote_to_float32(tensor) for tensor in (scores, scores_dot, upstream, upstream_dot)
    )
    if dropout_mask is not None:
        upstream, upstream_dot = upstream * dropout_mask, upstream_dot * dropout_mask
    if bias is None:
        weights = scores.softmax(dim=-1)
    else:
        # A query whose keys are all masked has zero weights.
        weights = (scores + bias).softmax(dim=-1).nan_to_num_(nan=0.0)

    def apply_softmax_jacobian(tensor: Tensor) -> Tensor:
        return softmax_backward(tensor, weights, -1, weights.dtype)

    weights_dot = apply_softmax_jacobian(scores_dot)
    gradient = apply_softmax_jacobian(upstream)
    centred_dot = scores_dot - (weights * scores_dot).sum(dim=-1, keepdim=True)
    centred = upstream - (weights * upstream).sum(dim=-1, keepdim=True)
    gradient_dot = apply_softmax_jacobian(torch.addcmul(upstream_dot, centred_dot, centred))
    if dropout_mask is not None:
        weights, weights_dot = weights * dropout_mask, weights_dot * dropout_mask
    return weights.to(dtype), weights_dot.to(dtype), gradient.to(dtype), gradient_dot.to(dtype)


def _create_attention_rule(bias_name: str | None) -> Rule:
    def apply_rule(node: Any) -> tuple[Saved, Formula]:
        query, key, value = (
            get_saved(node, "query"),
            get_saved(node, "key"),
            get_saved(node, "value"),
        )
        bias = get_saved(node, bias_name) if bias_name else None
        scale = (
            query.shape[-1] ** -0.5
            if get_saved(node, "scale") is None
            else get_saved(node, "scale")
        )
        is_causal = get_saved(node, "is_causal")
        dropout_mask = (
            partial(_recover_dropout_mask, node, query, value)
            if get_saved(node, "dropout_p")
            else None
        )
        formula = partial(_compute_attention_curvature, scale=scale, is_causal=is_causal)
        return (query, key, value, bias, dropout_mask), formula

    return apply_rule


def _recover_dropout_mask(node: Any, query: Tensor, value: Tensor) -> Tensor:
    """Return the scaled dropout mask of the fused kernel, which does not store it.

    The gradient of `value` is weights^T upstream, so a one-hot `upstream` extracts the weights.
    """
    query_count, head_size = query.shape[-2], value.shape[-1]
    query_indices = torch.arange(query_count, device=query.device)[:, None]
    columns = []
    for start in range(0, query_count, head_size):
        one_hot = query_indices == torch.arange(start, start + head_size, device=query.device)
        upstream = one_hot.to(query.dtype).expand(*query.shape[:-1], head_size).contiguous()
        with GraphExecGroup():
            columns.append(node(upstream)[2] != 0)
    keep_mask = torch.cat(columns, dim=-1)[..., :query_count].mT
    return keep_mask / (1 - get_saved(node, "dropout_p"))


def _compute_attention_curvature(inputs: FormulaInputs, scale: float, is_causal: bool) -> Gradients:
    query, key, value, bias, dropout_mask = inputs.saved
    batch_size, head_count = query.shape[:2]
    key_count = key.shape[2]
    # Half-precision matrix kernels are several times slower on unaligned rows.
    padding = -key_count % _ALIGNMENT if inputs.fused else 0

    def flatten_heads(tensor: Tensor | None, template: Tensor, pad_size: int) -> Tensor:
        tensor = torch.zeros_like(template) if tensor is None else tensor
        if tensor.shape[1] != head_count:
            tensor = tensor.repeat_interleave(head_count // tensor.shape[1], dim=1)
        return (F.pad(tensor, (0, 0, 0, pad_size)) if pad_size else tensor).flatten(0, 1)

    def add_matmul(
        left: Tensor, right: Tensor, factor: float, accumulator: Tensor | None = None
    ) -> Tensor:
        if accumulator is None:
            return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=factor)
        return accumulator.baddbmm_(left, right, alpha=factor)

    def unflatten_heads(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (batch_size, head_count)).detach()

    q, k, v, q_dot, k_dot, v_dot = (
        flatten_heads(tensor, template, pad_size)
        for tensors in (inputs.saved, inputs.tangents)
        for tensor, template, pad_size in zip(
            tensors, inputs.saved, (0, padding, padding), strict=False
        )
    )
    upstream = inputs.upstream.flatten(0, 1)
    scores_dot = unflatten_heads(add_matmul(q, k_dot.mT, scale, add_matmul(q_dot, k.mT, scale)))
    if len(inputs.tangents) > 3 and inputs.tangents[3] is not None:
        scores_dot[..., :key_count] += inputs.tangents[3]
    results = compile_formula(compute_softmax_curvature, inputs.fused)(
        unflatten_heads(add_matmul(q, k.mT, scale)),
        scores_dot,
        unflatten_heads(upstream @ v.mT),
        unflatten_heads(upstream @ v_dot.mT),
        _build_score_bias(bias, query, key_count, padding, is_causal),
        None if dropout_mask is None else F.pad(dropout_mask, (0, padding)),
    )
    weights, weights_dot, gradient, gradient_dot = (result.flatten(0, 1) for result in results)

    def restore_key_layout(tensor: Tensor, template: Tensor) -> Tensor:
        tensor = unflatten_heads(tensor)[:, :, : template.shape[2]]
        return (
            tensor
            if template.shape[1] == head_count
            else tensor.unflatten(1, (template.shape[1], -1)).sum(2)
        )

    return (
        unflatten_heads(add_matmul(weights, v_dot, 1, weights_dot @ v)),
        unflatten_heads(add_matmul(gradient, k_dot, scale, add_matmul(gradient_dot, k, scale))),
        restore_key_layout(
            add_matmul(gradient.mT, q_dot, scale, add_matmul(gradient_dot.mT, q, scale)), key
        ),
        restore_key_layout(weights_dot.mT @ upstream, value),
        unflatten_heads(gradient_dot)[..., :key_count].sum_to_size(bias.shape)
        if inputs.needs_grad[4]
        else None,
        None,
    )


def _build_score_bias(
    bias: Tensor | None, query: Tensor, key_count: int, padding: int, is_causal: bool
) -> Tensor | None:
    """Combine `bias`, the causal mask and the padding mask into one additive term."""
    if bias is None and not (padding or is_causal):
        return None
    bias = query.new_zeros(key_count) if bias is None else bias.detach()
    if is_causal:
        bias = bias + query.new_full((query.shape[2], key_count), -torch.inf).triu(1)
    return F.pad(bias.expand(*bias.shape[:-1], key_count), (0, padding), value=-torch.inf)


RULES: dict[str, Rule] = {
    "ScaledDotProductFlashAttentionForCpuBackward0": _create_attention_rule("attn_mask"),
    "ScaledDotProductFlashAttentionBackward0": _create_attention_rule(None),
    "ScaledDotProductEfficientAttentionBackward0": _create_attention_rule("attn_bias"),
    "ScaledDotProductCudnnAttentionBackward0": _create_attention_rule("attn_bias"),
}
