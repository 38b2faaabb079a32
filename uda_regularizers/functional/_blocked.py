"""Blockwise evaluation of per-sample functions, in bounded memory at every derivative order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import is_transform_active

Formula = Callable[..., Sequence[Tensor]]


def map_in_blocks(
    formula: Formula, block_size: int, samples: Tensor, *shared: Tensor
) -> Sequence[Tensor]:
    """Return `formula(samples, *shared)`, evaluated on `block_size` samples at a time.

    Dimension 0 of every output of `formula` must index the samples.
    """
    if samples.shape[0] <= block_size:
        return formula(samples, *shared)
    if is_transform_active(samples, *shared):
        block_outputs = [formula(block, *shared) for block in samples.split(block_size)]
        return [torch.cat(chunks) for chunks in zip(*block_outputs, strict=True)]
    return _BlockedFunction.apply(formula, block_size, 1, None, samples, *shared)


class _BlockedFunction(torch.autograd.Function):
    """Blockwise `formula` that saves only its inputs. Backward applies this class to its VJP.

    The first `batched_input_count` inputs are split along dimension 0. The first
    `batched_output_count` outputs (None: all) are concatenated, and the others summed over blocks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        formula: Formula,
        block_size: int,
        batched_input_count: int,
        batched_output_count: int | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        sample_count = inputs[0].shape[0]
        shared = [tensor.detach() for tensor in inputs[batched_input_count:]]
        outputs: list[Tensor] = []
        for start in range(0, sample_count, block_size):
            block = slice(start, start + block_size)
            results = formula(
                *(tensor.detach()[block] for tensor in inputs[:batched_input_count]), *shared
            )
            if start == 0:
                batched_output_count = (
                    len(results) if batched_output_count is None else batched_output_count
                )
                outputs += [
                    result.new_empty(sample_count, *result.shape[1:])
                    for result in results[:batched_output_count]
                ]
                outputs += [torch.zeros_like(result) for result in results[batched_output_count:]]
            for output, result in zip(outputs[:batched_output_count], results, strict=False):
                output[block] = result
            for output, result in zip(
                outputs[batched_output_count:], results[batched_output_count:], strict=True
            ):
                output += result
        ctx.settings = formula, block_size, batched_input_count, batched_output_count
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        formula, block_size, batched_input_count, batched_output_count = ctx.settings
        inputs = ctx.saved_tensors
        inputs_end = batched_output_count + len(inputs)

        def compute_vjp(*arguments: Tensor) -> Sequence[Tensor]:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                primals = [
                    tensor if tensor.requires_grad else tensor.detach().requires_grad_()
                    for tensor in arguments[batched_output_count:inputs_end]
                ]
                cotangents = arguments[:batched_output_count] + arguments[inputs_end:]
                return torch.autograd.grad(
                    formula(*primals), primals, cotangents, create_graph=create_graph
                )

        arguments = *upstream[:batched_output_count], *inputs, *upstream[batched_output_count:]
        gradients = _BlockedFunction.apply(
            compute_vjp,
            block_size,
            batched_output_count + batched_input_count,
            batched_input_count,
            *arguments,
        )
        return None, None, None, None, *gradients
