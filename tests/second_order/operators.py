"""A small test case for each operator with a rule, and the penalty gradient through it."""

import torch
import torch.nn.functional as F

from tests import reference
from uda_regularizers.second_order import compute_differentiable_gradient

apply_attention = F.scaled_dot_product_attention


def apply_frozen_batch_norm(x, *affine):
    statistic = torch.linspace(0.5, 2, x.shape[1], dtype=x.dtype, device=x.device)
    return F.batch_norm(x, statistic, statistic.flip(0), *affine)


def apply_masked_attention(q, k, v):
    mask = torch.arange(5 * 7, device=q.device).view(5, 7) % 3 > 0
    return apply_attention(q, k, v, mask)


QKV_SHAPES = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)]
IMAGE_SHAPE = (3, 4, 5, 6)

OPERATORS = {
    "conv": (lambda x, w, b: F.conv2d(x, w, b, 2, 1), [IMAGE_SHAPE, (2, 4, 3, 3), (2,)]),
    "conv_dilated": (lambda x, w: F.conv2d(x, w, dilation=2), [IMAGE_SHAPE, (2, 4, 2, 2)]),
    "conv_grouped": (lambda x, w: F.conv2d(x, w, groups=2), [IMAGE_SHAPE, (6, 2, 1, 1)]),
    "conv_depthwise": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=4),
        [IMAGE_SHAPE, (4, 1, 3, 3)],
    ),
    "conv_transposed": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1),
        [(2, 3, 3, 2), (3, 2, 3, 3), (2,)],
    ),
    "conv1d": (F.conv1d, [(2, 3, 6), (2, 3, 3), (2,)]),
    "conv3d": (F.conv3d, [(1, 2, 3, 3, 3), (2, 2, 2, 2, 2), (2,)]),
    "batch_norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        [IMAGE_SHAPE, (4,), (4,)],
    ),
    "batch_norm_no_affine": (lambda x: F.batch_norm(x, None, None, training=True), [(6, 3)]),
    "batch_norm_frozen": (apply_frozen_batch_norm, [IMAGE_SHAPE, (4,), (4,)]),
    "batch_norm_frozen_no_affine": (apply_frozen_batch_norm, [IMAGE_SHAPE]),
    "instance_norm": (
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        [IMAGE_SHAPE, (4,), (4,)],
    ),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [IMAGE_SHAPE, (4,), (4,)]),
    "group_norm_no_affine": (lambda x: F.group_norm(x, 1), [(3, 4)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), [IMAGE_SHAPE, (6,), (6,)]),
    "layer_norm_2d": (lambda x, w: F.layer_norm(x, (5, 6), w), [IMAGE_SHAPE, (5, 6)]),
    "relu": (lambda x: F.relu(x * 1, inplace=True), [IMAGE_SHAPE]),
    "relu6": (lambda x: F.relu6(x * 4, inplace=True), [IMAGE_SHAPE]),
    "hardsigmoid": (lambda x: F.hardsigmoid(x * 3), [IMAGE_SHAPE]),
    "hardswish": (lambda x: F.hardswish(x * 3, inplace=True), [IMAGE_SHAPE]),
    "silu": (lambda x: F.silu(x * 2, inplace=True), [IMAGE_SHAPE]),
    "gelu": (F.gelu, [IMAGE_SHAPE]),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), [IMAGE_SHAPE]),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), [IMAGE_SHAPE]),
    "attention": (apply_attention, QKV_SHAPES),
    "attention_masked": (apply_masked_attention, QKV_SHAPES),
    "attention_bias": (apply_attention, [*QKV_SHAPES, (1, 2, 5, 7)]),
    "attention_causal": (
        lambda *x: apply_attention(*x, is_causal=True, scale=0.3),
        [QKV_SHAPES[1]] * 3,
    ),
    "attention_grouped": (
        lambda *x: apply_attention(*x, enable_gqa=True),
        [(2, 4, 5, 8), *QKV_SHAPES[1:]],
    ),
}


def create_inputs(name, dtype=torch.float64, device="cpu", layout=torch.contiguous_format):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in OPERATORS[name][1]]
    if inputs[0].ndim == 4 and not name.startswith("attention"):
        inputs[0] = inputs[0].contiguous(memory_format=layout)
    return [tensor.to(device, dtype).requires_grad_() for tensor in inputs]


def compute_loss(name, inputs):
    output = OPERATORS[name][0](*inputs)
    offsets = torch.arange(output.numel(), device=output.device).view(output.shape) % 5
    return (output + offsets).sin().sum()


def compute_penalty_gradient(name, inputs, penalized=slice(None), **options):
    gradients = compute_differentiable_gradient(
        compute_loss(name, inputs), inputs[penalized], **options
    )
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)


def compute_reference_penalty_gradient(name, inputs, penalized=slice(None)):
    inputs = [tensor.detach().double().cpu().contiguous().requires_grad_() for tensor in inputs]
    with reference.use_unfused_operators():
        loss = compute_loss(name, inputs)
    gradients = torch.autograd.grad(loss, inputs[penalized], create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)
