"""Choose each mixture kernel's tile by `triton.autotune`.

A logit is rounded identically in every tile, but the order of a sum over components is not. The
choice is therefore cached on disk, which makes later processes repeat the results bit for bit.
Under `torch.use_deterministic_algorithms` nothing is timed, and the first tile is used.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from ..data.random_state import is_capturing_graph

REDUCTION_SIZE, DEFAULT_BLOCK_SIZE = 32, 32
# Larger blocks, other warp counts and more stages spill registers in some variants.
TILES = [
    triton.Config({"REDUCTION_SIZE": REDUCTION_SIZE, "BLOCK_SIZE": size, "STAGES": 1}, 4)
    for size in (DEFAULT_BLOCK_SIZE, 16)
]
COMPILER_OPTIONS = {"enable_fp_fusion": True}
_KEY = ["d", "size_class", "PAIRED", "SECOND_ORDER"]

type Grid = Callable[[Mapping[str, Any]], tuple[int, ...]]


def launch_kernel(kernel: Any, grid: Grid, z: Tensor, *arguments: Any) -> None:
    """Run `kernel`, whose first argument is `z` and whose last ones are the tile's."""
    if should_tune(z):
        get_autotuner(kernel)[grid](z, *arguments, **COMPILER_OPTIONS)
    else:
        kernel[grid](z, *arguments, **TILES[0].all_kwargs(), **COMPILER_OPTIONS)


def should_tune(z: Tensor) -> bool:
    return z.is_cuda and not torch.are_deterministic_algorithms_enabled()


def get_size_class(pair_count: int) -> int:
    """Return a key that is the same within a factor of 16, so that few sizes are timed."""
    return pair_count.bit_length() // 4


@functools.cache
def get_autotuner(kernel: Any) -> Any:
    pruning = {"early_config_prune": _prune_tiles}
    return triton.autotune(TILES, _KEY, prune_configs_by=pruning, cache_results=True)(kernel)


def _prune_tiles(tiles: list[Any], arguments: Mapping[str, Any], **_: Any) -> list[Any]:
    if is_capturing_graph(arguments["z"].device):
        raise RuntimeError(
            "The KL kernels time their tiles at the first call of each size, which a CUDA graph "
            "cannot capture. Run one eager step with these batch sizes first."
        )
    return tiles
