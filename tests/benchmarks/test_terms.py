"""The first-order regularizers on the CPU, against the references and an unregularized step."""

import functools

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import uda_regularizers as udar
from examples.pipeline.experiments.networks import build_network
from examples.pipeline.settings import make_settings
from tests import reference
from tests.harness import RecipeAfterWarmUp, create_first_order_regularizers
from uda_regularizers.functional import mixture_divergences

from .steps import (
    Workload,
    create_digit_network,
    create_kl_step,
    format_milliseconds,
    measure_peak_bytes,
)

pytestmark = pytest.mark.speed


@pytest.mark.parametrize(
    ("batch_size", "d", "target"),
    [(256, 256, 150), (256, 16, 10), (1, 1, 1), (8, 2, 1), (32, 10, 1), (1024, 2, 1), (4, 2048, 1)],
)
def test_kl_term_speedup(benchmark_interleaved, report_result, batch_size, d, target):
    library_step, reference_step = (
        create_kl_step(function, batch_size, d)
        for function in (mixture_divergences, reference.mixture_divergences)
    )
    times = benchmark_interleaved(library=library_step, reference=reference_step, rounds=5)
    label = f"KL term, {batch_size} + {batch_size} samples, d = {d}: speed-up"
    report_result(
        label, times["reference"] / times["library"], target, note=format_milliseconds(times)
    )


def test_kl_term_peak_memory(report_result):
    peak = measure_peak_bytes(create_kl_step(mixture_divergences, 8192, 256))
    report_result(
        "KL term, 8192 + 8192 samples, d = 256: GB above its inputs", peak / 1e9, at_most=1
    )


def test_kl_step_speedup(benchmark_interleaved, report_result):
    """The published digit setting. The library step uses the pipeline's network and `attach`."""
    shape = (512, 1, 28, 28)
    reference_workload = Workload(
        create_digit_network(512, udar.GaussianLatent()), shape, torch.contiguous_format
    )
    network = build_network(
        make_settings("paper", "rotated-0-45", "kl"), reference_workload.images, 10
    )
    library_workload = Workload(network, shape, torch.channels_last)

    def compute_reference_loss(model):
        latent = model[-2].draw(model[:-2](reference_workload.images))
        task_loss = F.cross_entropy(model[-1](latent.sample[:256]), reference_workload.labels[:256])
        divergences = reference.mixture_divergences(latent.sample, latent.mean, latent.std, 256)
        return task_loss + 0.2 * divergences.sum()

    step = library_workload.create_attached_step(
        [udar.KLAlignment(0.2, estimator="plain")], forward="joint"
    )
    times = benchmark_interleaved(
        library=step,
        reference=reference_workload.create_custom_step(compute_reference_loss),
        plain=library_workload.create_plain_step(),
        rounds=3,
    )
    speedup = times["reference"] / times["library"]
    report_result(
        "KL step, published digit setting: speed-up", speedup, 3.3, note=format_milliseconds(times)
    )


def create_published_mian_step(workload, domain_count):
    """Return a step with four forward and three backward encoder passes, run per domain."""
    model, optimizer = workload.create_model_and_optimizer()
    encoder, head = model[:-1], model[-1]
    layers = nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU()
    discriminator = nn.Sequential(*layers, nn.Linear(512, domain_count))
    discriminator_optimizer = torch.optim.SGD(discriminator.parameters(), 0.0, 0.9, fused=True)
    one_hot = F.one_hot(
        torch.arange(domain_count).repeat_interleave(len(workload.labels) // domain_count)
    ).float()

    def compute_task_loss(features):
        source_features = torch.cat(features[:-1])
        return F.cross_entropy(head(source_features), workload.labels[: len(source_features)])

    losses = [
        (
            optimizer,
            lambda features: (
                compute_task_loss(features) + 1e-4 * sum(map(reference.spectral_penalty, features))
            ),
        ),
        (optimizer, lambda features: F.mse_loss(discriminator(torch.cat(features)), 1 - one_hot)),
        (optimizer, compute_task_loss),
        (
            discriminator_optimizer,
            lambda features: F.mse_loss(discriminator(torch.cat(features).detach()), one_hot),
        ),
    ]

    def step():
        for loss_optimizer, compute_loss in losses:
            loss_optimizer.zero_grad()
            compute_loss(
                [encoder(images) for images in workload.images.chunk(domain_count)]
            ).backward()
            loss_optimizer.step()

    return step


def test_mian_step_speedup(benchmark_interleaved, report_result):
    shape, settings = (5 * 128, 3, 32, 32), make_settings("paper", "mnist+usps-svhn", "mian")
    workload = Workload(build_network(settings, torch.empty(shape), 10), shape)
    discriminator = udar.InformationDiscriminator(1, num_sources=4, hidden_sizes=(1024, 512))
    library_step = workload.create_attached_step(
        [discriminator, udar.SpectralPenalty()], source_count=4, forward="joint"
    )
    times = benchmark_interleaved(
        library=library_step, published=create_published_mian_step(workload, 5), rounds=3
    )
    speedup = times["published"] / times["library"]
    report_result(
        "MIAN-γ step, four sources: speed-up", speedup, 3, note=format_milliseconds(times)
    )


@pytest.mark.parametrize(("batch_size", "image_size"), [(64, 64), (256, 64), (32, 224)])
def test_first_order_overhead(benchmark_interleaved, report_result, batch_size, image_size):
    workload = Workload(
        timm.create_model("resnet18", num_classes=31), (batch_size, 3, image_size, image_size)
    )
    times = benchmark_interleaved(
        first_order=workload.create_attached_step(create_first_order_regularizers()),
        recipe=workload.create_attached_step([RecipeAfterWarmUp()]),
        plain=workload.create_plain_step(),
    )
    label = (
        f"ResNet-18, {batch_size // 2} + {batch_size // 2} samples, {image_size} px: plain steps"
    )
    for name, key, target in (
        ("Four first-order terms", "first_order", 1.05),
        ("Recipe, whose third pass makes the floor 1.5", "recipe", 1.65),
    ):
        report_result(
            f"{name}, {label}",
            times[key] / times["plain"],
            None,
            target,
            format_milliseconds(times),
        )


def create_head_only_step(regularizer_class, batch_size=64, class_count=10, source_count=2):
    """Return a step on a single linear layer, so that the regularizer dominates the cost."""
    workload = Workload(
        nn.Linear(256, class_count), (batch_size * (source_count + 1), 256), torch.preserve_format
    )
    options = (
        {"num_sources": source_count} if regularizer_class is udar.InformationDiscriminator else {}
    )
    return workload.create_attached_step([regularizer_class(0.1, **options)], source_count)


@pytest.mark.parametrize(
    ("regularizer_class", "complexity_exponent"),
    [
        (udar.KLAlignment, 2),
        (udar.LabelInformationControl, 1),
        (udar.InformationDiscriminator, 1),
        (udar.SpectralPenalty, 2),
        (RecipeAfterWarmUp, 2),
    ],
)
def test_time_scaling_at_10x_input_size(
    benchmark_interleaved, report_result, regularizer_class, complexity_exponent
):
    create_step = functools.partial(create_head_only_step, regularizer_class)
    steps = {
        "samples": create_step(batch_size=640),
        "classes": create_step(class_count=100),
        "domains": create_step(source_count=29),
    }
    baseline = create_step()
    times = benchmark_interleaved(baseline=baseline, **steps, rounds=3)
    for name, step in steps.items():
        max_ratio = 10 if name == "classes" else 10**complexity_exponent
        memory = f"memory {measure_peak_bytes(step) / measure_peak_bytes(baseline):.1f}x"
        report_result(
            f"{regularizer_class.__name__}, 10x {name}: time",
            times[name] / times["baseline"],
            None,
            max_ratio,
            memory,
        )
