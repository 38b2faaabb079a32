"""Buffers and grids for the mixture kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import mixture_kernels
from .tuning import (
    COMPILER_OPTIONS,
    DEFAULT_BLOCK_SIZE,
    REDUCTION_SIZE,
    get_size_class,
    launch_kernel,
)

MERGE_BLOCK_SIZE, MERGE_WARPS = 1024, 32

_PROGRAMS_TO_FILL_DEVICE = 1024
_MIN_CHUNKS_PER_PROGRAM = 16


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _choose_split_count(output_count: int, reduction_count: int, d: int) -> int:
    """Return the number of programs per reduction.

    It is capped at the number that fills the device, which bounds the scratch memory.
    """
    tile_count = _ceil_div(reduction_count, REDUCTION_SIZE)
    occupancy_limit = _PROGRAMS_TO_FILL_DEVICE // _ceil_div(output_count, DEFAULT_BLOCK_SIZE)
    workload_limit = (
        tile_count * _ceil_div(d, mixture_kernels.DIM_BLOCK_SIZE.value) // _MIN_CHUNKS_PER_PROGRAM
    )
    return max(1, min(tile_count, occupancy_limit, workload_limit))


def _allocate_buffer(template: Tensor, *shape: int) -> Tensor:
    return template.new_empty(shape, dtype=torch.float32)


def compute_values(
    z: Tensor,
    mean: Tensor,
    std: Tensor,
    num_source: int,
    skew: Sequence[float],
    direction: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the result, or its derivative along `direction`, and the softmax statistics."""
    (n, d), m = z.shape, mean.shape[0]
    paired, has_direction = num_source > 0, direction is not None
    mixture_count = 2 if paired else 1
    split_count = _choose_split_count(n * mixture_count, _ceil_div(m, mixture_count), d)
    partials = _allocate_buffer(z, mixture_count, split_count, 3, n)
    statistics = _allocate_buffer(z, mixture_count, 3, n)
    result = _allocate_buffer(z, 2 if paired else n)
    with torch.cuda.device(z.get_device()):
        launch_kernel(
            mixture_kernels.compute_partial_sums,
            lambda tile: (_ceil_div(n, tile["BLOCK_SIZE"]), split_count, mixture_count),
            z, mean, std, direction if has_direction else z, partials,
            n, m, d, num_source, split_count, get_size_class(n * m), paired, has_direction,
        )  # fmt: skip
        mixture_kernels.merge_partial_sums[1,](
            partials, statistics, result, n, m, d, num_source, split_count, *map(float, skew),
            paired, has_direction, MERGE_BLOCK_SIZE, num_warps=MERGE_WARPS, **COMPILER_OPTIONS,
        )  # fmt: skip
    return result, statistics


def compute_gradients(
    upstream: Tensor,
    z: Tensor,
    mean: Tensor,
    std: Tensor,
    statistics: Tensor,
    num_source: int,
    direction: Tensor | None = None,
) -> Tensor:
    """Return the gradients of `z`, `mean` and `std`, stacked with shape `(n + 2 m, d)`.

    If `direction` is given, return their derivative along it instead.
    """
    (n, d), m = z.shape, mean.shape[0]
    has_direction = direction is not None
    sample_splits, component_splits = _choose_split_count(n, m, d), _choose_split_count(m, n, d)
    if num_source > 0:
        # One buffer and one sum: at typical sizes, call overhead exceeds the kernel time.
        sample_output = component_output = _allocate_buffer(z, sample_splits, n + 2 * m, d)
    else:
        sample_output = _allocate_buffer(z, sample_splits, n, d)
        component_output = _allocate_buffer(z, component_splits, 2 * m, d)

    def count_programs(tile: Mapping[str, int]) -> tuple[int]:
        sample_blocks, component_blocks = (_ceil_div(x, tile["BLOCK_SIZE"]) for x in (n, m))
        return (sample_blocks * sample_splits + component_blocks * component_splits,)

    with torch.cuda.device(z.get_device()):
        launch_kernel(
            mixture_kernels.accumulate_gradients, count_programs,
            z, mean, std, direction if has_direction else z, statistics, upstream.contiguous(),
            sample_output, component_output, n, m, d, num_source, sample_splits, component_splits,
            get_size_class(n * m), num_source > 0, has_direction,
        )  # fmt: skip
    if num_source > 0:
        return sample_output.sum(dim=0)
    return torch.cat([sample_output.sum(dim=0), component_output.sum(dim=0)])
