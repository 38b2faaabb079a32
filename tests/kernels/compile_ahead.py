"""Compile every kernel configuration for one architecture, with no GPU, and print its spills.

Runs in a subprocess, because Triton cannot compile while its interpreter is enabled.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from uda_regularizers.kernels import mixture_kernels, mixture_launch, tuning

DTYPES = ("fp32", "fp16", "bf16")
INTEGER_ARGUMENTS = {
    "n",
    "m",
    "d",
    "num_source",
    "split_count",
    "sample_splits",
    "component_splits",
    "size_class",
}


def measure_stack_bytes(kernel, constants, warps, dtype, aligned, capability):
    def get_argument_type(name):
        if name in constants:
            return "constexpr"
        if name in INTEGER_ARGUMENTS:
            return "i32"
        if name.endswith("_skew"):
            return "fp32"
        return f"*{dtype}" if name in ("z", "mean", "std") else "*fp32"

    signature = {name: get_argument_type(name) for name in kernel.arg_names}
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*") or (name == "d" and aligned)
    }
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, **mixture_launch.COMPILER_OPTIONS},
    )
    with tempfile.TemporaryDirectory() as directory:
        binary = Path(directory) / "kernel.cubin"
        binary.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def measure_spills(capability):
    for paired, second_order in itertools.product([False, True], repeat=2):
        flags = {"PAIRED": paired, "SECOND_ORDER": second_order}
        merge_config = (
            flags | {"BLOCK_SIZE": mixture_launch.MERGE_BLOCK_SIZE},
            mixture_launch.MERGE_WARPS,
        )
        yield (
            f"merge {flags}",
            measure_stack_bytes(
                mixture_kernels.merge_partial_sums, *merge_config, "fp32", True, capability
            ),
        )
        kernels = mixture_kernels.compute_partial_sums, mixture_kernels.accumulate_gradients
        # The other tiles are compiled in one variant, to keep this quick.
        variants = [(0, *item) for item in itertools.product(DTYPES, [False, True])]
        variants += [(index, "fp32", False) for index in range(1, len(tuning.TILES))]
        for kernel, (index, dtype, aligned) in itertools.product(kernels, variants):
            tile = tuning.TILES[index]
            options = flags | tile.kwargs, tile.num_warps, dtype, aligned, capability
            name = f"{kernel.__name__} {flags} tile {index} {dtype} {aligned=}"
            yield name, measure_stack_bytes(kernel, *options)


if __name__ == "__main__":
    print(json.dumps(dict(measure_spills(int(sys.argv[1])))))
