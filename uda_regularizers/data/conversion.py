"""Convert target tensors to the source's device, dtype and memory format, without losing values."""

import torch
from torch import Tensor

from ..validation import describe_value
from .model_call import Inputs, ModelCall

# Beyond both limits, one domain is in 0-255 and the other is not.
_MIN_BYTE_RANGE_PEAK = 64
_MAX_PEAK_RATIO = 20


def validate_like(target: object, source: Tensor, name: str) -> Tensor:
    """Return `target` if it can replace `source`, the input `name`."""
    if not isinstance(target, Tensor):
        raise TypeError(f"Expected a target tensor for {name}, got {describe_value(target)}.")
    if target.ndim != source.ndim or not target.numel():
        raise ValueError(
            f"Expected a non-empty target batch with the source's dimensions for {name}, got "
            f"source {tuple(source.shape)} and target {tuple(target.shape)}."
        )
    if source.is_floating_point() != target.is_floating_point():
        raise TypeError(
            f"Expected a target batch like the source's {source.dtype}, got {target.dtype} for "
            f"{name}. Give both the same transform."
        )
    return target


def convert_inputs(source: ModelCall, inputs: Inputs) -> Inputs:
    return {path: convert_like(tensor, source.inputs[path]) for path, tensor in inputs.items()}


def convert_like(target: Tensor, source: Tensor) -> Tensor:
    """Return `target` in the device, dtype and memory format of `source`."""
    # A non-blocking copy to the host could be read before it completes.
    target = convert_dtype(target, source.dtype).to(source.device, non_blocking=not source.is_cpu)
    return _match_memory_format(target, source)


def convert_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `tensor`. Floating-point rounding is accepted; overflow raises a `ValueError`."""
    converted = tensor.to(dtype)
    if converted is tensor or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return converted
    if not tensor.is_floating_point():
        is_lossy = (converted.long() != tensor.long()).any()
    elif torch.finfo(dtype).max < torch.finfo(tensor.dtype).max / 2:
        is_lossy = (converted.isinf() & tensor.isfinite()).any()
    else:
        return converted
    if is_lossy:
        low, high = tensor.double().aminmax()
        raise ValueError(
            f"Converting a {tensor.dtype} batch with values in [{low:g}, {high:g}] to the model "
            f"input's {dtype} would lose values. Give both domains the same dtype and scale."
        )
    return converted


def concatenate_batches(source: Tensor, target: Tensor) -> Tensor:
    """Return both batches as one, in the memory format of `source`."""
    if source.shape[1:] != target.shape[1:]:
        raise ValueError(
            'forward="joint" needs batches that differ only in batch size, got source '
            f"{tuple(source.shape)} and target {tuple(target.shape)}. Give both the same "
            'transform, or pass forward="separate".'
        )
    return _match_memory_format(torch.cat([source, target]), source)


def validate_ranges(source: Tensor, target: Tensor) -> None:
    """Raise if only one batch is in the 0-255 range. This synchronizes with the device."""
    if not source.is_floating_point():
        return
    batches = [batch.detach().reshape(len(batch), -1) for batch in (source, target)]
    # The median over the samples, as one outlier is no difference of scale.
    min_peak, max_peak = sorted(float(batch.abs().amax(dim=1).median()) for batch in batches)
    threshold = max(_MIN_BYTE_RANGE_PEAK, _MAX_PEAK_RATIO * min_peak)
    if min_peak > 0 and threshold <= max_peak < torch.inf:
        source_range, target_range = (
            f"[{batch.min():.4g}, {batch.max():.4g}]" for batch in batches
        )
        raise ValueError(
            f"Expected source and target values on one scale, got source {source_range} and "
            f"target {target_range}. Give both the same transform, or pass check_range=False to "
            "attach if this is the shift."
        )


def _match_memory_format(tensor: Tensor, source: Tensor) -> Tensor:
    if source.ndim in (4, 5) and source.stride(1) == 1:
        # With one channel, contiguous(memory_format=...) would leave the strides as they are.
        return tensor.movedim(1, -1).flatten().view_as(tensor.movedim(1, -1)).movedim(-1, 1)
    return tensor.contiguous()
