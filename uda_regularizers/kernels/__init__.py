"""The fused CUDA implementations and their dispatch logic. Triton is imported on first use."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_compat import is_dispatch_mode_active, is_forward_ad_active, is_functorch_active

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def is_transform_active(*tensors: Tensor) -> bool:
    """Return whether `torch.func` or forward-mode AD is active; both need built-in operators."""
    if is_functorch_active():
        return True
    return is_forward_ad_active() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def is_tracing() -> bool:
    """Return whether a compiler or a dispatch mode is active and must intercept each operator."""
    return torch.compiler.is_compiling() or is_dispatch_mode_active()


def should_fuse(tensor: Tensor, fused: bool | None, *others: Tensor) -> bool:
    """Return whether to use the fused implementation. `fused=None` selects automatically."""
    if fused is None:
        has_supported_dtypes = all(operand.dtype != torch.float64 for operand in (tensor, *others))
        fused = tensor.is_cuda and _HAS_TRITON and has_supported_dtypes
    return fused and not is_transform_active(tensor, *others)


def compile_formula[Result](formula: Callable[..., Result], fused: bool) -> Callable[..., Result]:
    """Return `formula` compiled, or unchanged if `fused` is false or a tracer is active."""
    if not fused or is_tracing():
        return formula
    return _compile_cached(formula)


@functools.cache
def _compile_cached(formula: Callable[..., Any]) -> Callable[..., Any]:
    # With dynamic shapes, one compiled graph handles every layer of a model.
    return torch.compile(formula, dynamic=True)
