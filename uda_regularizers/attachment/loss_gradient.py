"""The gradient of the task loss for the heads' outputs, which reveals how it uses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.heads import Head, flatten_positions
from ..tasks import OutputGradient
from .observer import SourcePass

_MAX_FACTOR = 2**15


def compute_head_gradients(
    loss: Tensor, source_pass: SourcePass, heads: Sequence[Head]
) -> tuple[list[OutputGradient], int]:
    """Return the source's outputs and gradients for each head that `loss` uses, the largest first.

    The gradients are multiplied by the returned factor, which prevents float16 from underflowing.
    """
    outputs = {
        index: output for index, output in source_pass.head_outputs.items() if output.requires_grad
    }
    logits = source_pass.activations.logits
    batch_size, factor = len(logits), min(logits.shape[:-1].numel(), _MAX_FACTOR)
    if not (outputs and loss.requires_grad):
        return [], factor
    roots = [(loss, torch.full_like(loss, factor))]
    if (replay := source_pass.replay) is not None:
        upstream = _compute_gradients(roots, replay.detached_outputs)
        pairs = zip(replay.outputs, upstream, strict=True)
        roots = [(output, gradient) for output, gradient in pairs if gradient is not None]
    gradients = _compute_gradients(roots, list(outputs.values()))
    results = [
        OutputGradient(*(flatten_positions(heads[index], x.detach())[:batch_size] for x in pair))
        for index, *pair in zip(outputs, outputs.values(), gradients, strict=True)
        if pair[1] is not None
    ]
    return sorted(results, key=lambda result: -result.output.shape[1]), factor


def _compute_gradients(
    roots: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]
) -> Sequence[Any]:
    if not roots:
        return [None] * len(inputs)
    outputs, upstream = zip(*roots, strict=True)
    with torch.autocast(outputs[0].device.type, enabled=False):
        return torch.autograd.grad(outputs, inputs, upstream, retain_graph=True, allow_unused=True)
