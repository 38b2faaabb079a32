"""Wall-clock time of the fused implementations against the references, on a GPU."""

import functools

import pytest
import timm
import torch

import uda_regularizers as udar
from tests import reference
from tests.harness import RecipeAfterWarmUp, create_first_order_regularizers
from uda_regularizers.functional import mixture_divergences

from .steps import Workload, create_kl_step, format_milliseconds

pytestmark = [pytest.mark.speed, pytest.mark.cuda]


@pytest.fixture(autouse=True)
def _reset_compiler_and_cache():
    torch.compiler.reset()
    torch.cuda.empty_cache()


def fits_in_memory(function):
    try:
        function()
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("batch_size", "d"), [(256, 16), (256, 256), (1024, 64), (1024, 256), (4096, 16), (4096, 512)]
)
def test_kl_term_speedup(benchmark_interleaved, report_result, batch_size, d):
    compiled = torch.compile(reference.mixture_divergences, dynamic=False)
    baselines = {"eager": reference.mixture_divergences, "compiled": compiled}
    baselines = {
        name: create_kl_step(function, batch_size, d, "cuda")
        for name, function in baselines.items()
    }
    runnable_baselines = {
        name: function for name, function in baselines.items() if fits_in_memory(function)
    }
    torch.cuda.empty_cache()
    unfused = create_kl_step(
        functools.partial(mixture_divergences, fused=False), batch_size, d, "cuda"
    )
    times = benchmark_interleaved(
        library=create_kl_step(mixture_divergences, batch_size, d, "cuda"),
        unfused=unfused,
        **runnable_baselines,
    )
    note = format_milliseconds(times) + "".join(
        f", {name} out of memory" for name in baselines if name not in runnable_baselines
    )
    label = f"KL term, {batch_size} samples, d = {d}"
    best_time = min(map(times.get, runnable_baselines), default=torch.inf)
    report_result(
        f"{label}: speed-up over the best baseline",
        best_time / times["library"],
        at_least=2,
        note=note,
    )
    if (batch_size, d) == (1024, 256):
        report_result(
            f"{label}: speed-up over eager", times["eager"] / times["library"], at_least=10
        )


def create_workload(name, batch_size=64):
    return Workload(timm.create_model(name), (batch_size, 3, 224, 224), device="cuda", bf16=True)


@pytest.mark.parametrize("name", ["resnet50", "vit_base_patch16_224"])
def test_exact_penalty_step_time(benchmark_interleaved, report_result, name):
    workload = create_workload(name)
    library_step = workload.create_attached_step([udar.GradientPenalty(0.01)])
    times = benchmark_interleaved(
        library=library_step,
        plain=workload.create_plain_step(),
        reference=workload.create_reference_penalty_step(),
        rounds=5,
    )
    label = f"Exact penalty, {name}, bf16, batch 64"
    relative_time = times["library"] / times["plain"]
    report_result(
        f"{label}: plain steps", relative_time, at_most=3.3, note=format_milliseconds(times)
    )
    target = 2 if name == "resnet50" else 1
    report_result(
        f"{label}: speed-up over the reference", times["reference"] / times["library"], target
    )


@pytest.mark.parametrize("batch_size", [128, 256])
def test_first_order_overhead(benchmark_interleaved, report_result, batch_size):
    workload = create_workload("resnet50", batch_size)
    times = benchmark_interleaved(
        library=workload.create_attached_step(create_first_order_regularizers()),
        recipe=workload.create_attached_step([RecipeAfterWarmUp()]),
        plain=workload.create_plain_step(),
    )
    label = f"ResNet-50, bf16, {batch_size // 2} + {batch_size // 2} samples: plain steps"
    relative_time = times["library"] / times["plain"]
    report_result(
        f"Four first-order regularizers, {label}",
        relative_time,
        at_most=1.03,
        note=format_milliseconds(times),
    )
    report_result(f"Recommended recipe, {label}", times["recipe"] / times["plain"])
