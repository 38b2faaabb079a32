"""The cost of the gradient penalty on the CPU, relative to an unregularized (plain) step."""

import pytest
import timm
import torch

import uda_regularizers as udar
from tests.helpers import measure_cosine, measure_error

from .steps import Workload, create_digit_network, format_milliseconds, measure_peak_bytes

pytestmark = pytest.mark.speed

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
MAX_RELATIVE_TIMES = {
    "resnet18": 3.3,
    "resnet50": 3.3,
    "convnext_atto": 3.3,
    "vit_tiny_patch16_224": 3.3,
    "digit": 3.3,
    "efficientnet_b0": 4,
    "mobilenetv3_large_100": 4,
}
MIN_SPEEDUPS = {"resnet50": 2, "efficientnet_b0": 3}
UNTUNED_MODELS = ["regnety_004", "densenet121", "mobilenetv2_100", "resnext26ts", "poolformer_s12"]


def create_workload(name, batch_size, layout="channels-last", image_size=None):
    if name == "digit":
        return Workload(create_digit_network(128), (batch_size, 1, 28, 28), LAYOUTS[layout])
    image_size = image_size or (96 if batch_size < 32 else 64)
    model = timm.create_model(
        name, num_classes=10, **({"img_size": image_size} if "vit" in name else {})
    )
    return Workload(model, (batch_size, 3, image_size, image_size), LAYOUTS[layout])


def benchmark_exact_penalty(
    benchmark_interleaved, report_result, name, batch_size, layout, max_relative_time, min_speedup
):
    workload = create_workload(name, batch_size, layout)
    library_step = workload.create_attached_step([udar.GradientPenalty(0.01)])
    times = benchmark_interleaved(
        library=library_step,
        plain=workload.create_plain_step(),
        reference=workload.create_reference_penalty_step(),
        rounds=3,
    )
    label = f"Exact, {name}, {layout}, batch {batch_size}"
    report_result(
        f"{label}: plain steps",
        times["library"] / times["plain"],
        None,
        max_relative_time,
        format_milliseconds(times),
    )
    report_result(f"{label}: speed-up", times["reference"] / times["library"], min_speedup)


@pytest.mark.parametrize("batch_size", [8, 64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MAX_RELATIVE_TIMES)
def test_exact_penalty_step_time(benchmark_interleaved, report_result, name, layout, batch_size):
    min_speedup = MIN_SPEEDUPS.get(name, 1) if layout == "channels-last" else 1
    benchmark_exact_penalty(
        benchmark_interleaved,
        report_result,
        name,
        batch_size,
        layout,
        MAX_RELATIVE_TIMES[name],
        min_speedup,
    )


@pytest.mark.parametrize("name", UNTUNED_MODELS)
def test_exact_penalty_step_time_on_untuned_models(benchmark_interleaved, report_result, name):
    benchmark_exact_penalty(
        benchmark_interleaved,
        report_result,
        name,
        16,
        "channels-last",
        None,
        1 if "former" in name else 2,
    )


@pytest.mark.parametrize("batch_size", [8, 64])
@pytest.mark.parametrize("name", ["resnet50", "vit_tiny_patch16_224", "efficientnet_b0"])
def test_both_methods_against_the_reference(benchmark_interleaved, report_result, name, batch_size):
    workload, methods = create_workload(name, batch_size), ("exact", "finite_difference")
    steps = {x: workload.create_attached_step([udar.GradientPenalty(method=x)]) for x in methods}
    steps |= {"plain": workload.create_plain_step()}
    steps |= {"reference": workload.create_reference_penalty_step()}
    times = benchmark_interleaved(**steps, rounds=5)
    speedups = 1, {"resnet50": 2.2, "vit_tiny_patch16_224": 1.4}.get(name, 1)
    for method, max_time, min_speedup in zip(methods, (3.3, 2.3), speedups, strict=True):
        label = f"{method}, {name}, batch {batch_size}"
        report_result(f"{label}: plain steps", times[method] / times["plain"], None, max_time)
        report_result(f"{label}: speed-up", times["reference"] / times[method], min_speedup)


@pytest.mark.parametrize("batch_size", [8, 64])
def test_approximate_penalty_step_time(benchmark_interleaved, report_result, batch_size):
    workload = create_workload("resnet50", batch_size)
    variants = {
        "head": ({"scope": "head"}, 1.1),
        "every 4": ({"every": 4}, 1.6),
    }
    variant_steps = {
        name: workload.create_attached_step([udar.GradientPenalty(0.01, **variant[0])])
        for name, variant in variants.items()
    }
    periodic_step = variant_steps["every 4"]
    variant_steps["every 4"] = lambda: [periodic_step() for _ in range(4)]
    times = benchmark_interleaved(plain=workload.create_plain_step(), **variant_steps, rounds=3)
    times["every 4"] /= 4
    for name, (_, target) in variants.items():
        report_result(
            f"{name}, resnet50, batch {batch_size}: plain steps",
            times[name] / times["plain"],
            None,
            target,
        )


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0", "vit_tiny_patch16_224"])
@pytest.mark.parametrize("image_size", [96, 224])
def test_penalty_peak_memory(report_result, name, image_size):
    workload = create_workload(name, 8, image_size=image_size)
    label = f"Peak memory, {name}, batch 8, {image_size} px"
    plain_bytes = measure_peak_bytes(workload.create_plain_step())
    reference_bytes = measure_peak_bytes(workload.create_reference_penalty_step())
    exact_bytes, finite_difference_bytes = (
        measure_peak_bytes(
            workload.create_attached_step([udar.GradientPenalty(0.01, method=method)])
        )
        for method in ("exact", "finite_difference")
    )
    report_result(f"{label}: exact over reference", exact_bytes / reference_bytes, at_most=1)
    report_result(
        f"{label}: finite difference over plain",
        finite_difference_bytes / plain_bytes,
        at_most=1.3,
    )


def compute_gradient(workload, weight, bf16=False, **options):
    model, optimizer = workload.create_model_and_optimizer()
    uda = udar.attach(model, optimizer, regularizers=[udar.GradientPenalty(weight, **options)])
    with torch.autocast("cpu", enabled=bf16):
        loss = uda(torch.nn.functional.cross_entropy(model(workload.images), workload.labels))
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), uda.metrics


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "vit_tiny_patch16_224"])
def test_bf16_gradient_cosine(report_result, name):
    workload = create_workload(name, 32)
    (plain, _), (bf16_plain, _) = (compute_gradient(workload, 0, x) for x in (False, True))
    exact, metrics = compute_gradient(workload, 0.1)
    bf16_exact, bf16_metrics = compute_gradient(workload, 0.1, True)
    plain_cosine = measure_cosine([bf16_plain], [plain])
    penalty_error = measure_error(bf16_metrics.values(), metrics.values())
    note = f"plain gradient {plain_cosine:.3f}; relative error of the penalty {penalty_error:.1%}"
    cosine = measure_cosine([bf16_exact], [exact])
    report_result(f"bf16 against float32, {name}: cosine", cosine, note=note)


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "vit_tiny_patch16_224"])
def test_finite_difference_cosine(report_result, name):
    workload = create_workload(name, 32)
    plain, exact = (compute_gradient(workload, weight)[0] for weight in (0, 0.1))
    actual = compute_gradient(workload, 0.1, method="finite_difference")[0]
    cosine = measure_cosine([actual - plain], [exact - plain])
    report_result(f"Finite difference against exact, {name}", cosine, 0.99, note=f"{cosine:.4f}")
