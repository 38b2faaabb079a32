"""The autotuner, with a clock that makes each tile win in turn."""

import itertools

import pytest
import torch

from tests import reference
from tests.helpers import create_gaussians, measure_error
from uda_regularizers.functional import mixture_divergences
from uda_regularizers.kernels import mixture_kernels, tuning

KERNELS = mixture_kernels.compute_partial_sums, mixture_kernels.accumulate_gradients


@pytest.fixture
def autotuners():
    tuning.get_autotuner.cache_clear()
    yield [tuning.get_autotuner(kernel) for kernel in KERNELS]
    tuning.get_autotuner.cache_clear()


def compute_derivatives(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    value = function(*inputs, 37)
    gradients = torch.autograd.grad(value.sum(), inputs, create_graph=True)
    norm = sum(gradient.square().sum() for gradient in gradients)
    return [value, *gradients, *torch.autograd.grad(norm, inputs)]


@pytest.mark.parametrize("winner", range(len(tuning.TILES)))
def test_every_tile_gives_the_reference_result(autotuners, monkeypatch, device, winner):
    """The forward and the backward kernel get different tiles."""
    monkeypatch.setattr(tuning, "should_tune", lambda _: True)
    for autotuner, index in zip(
        autotuners, (winner, (winner + 1) % len(tuning.TILES)), strict=True
    ):
        times = itertools.cycle([[float(x != index)] * 3 for x in range(len(tuning.TILES))])
        autotuner.do_bench, autotuner.cache_results = (
            lambda *_, times=times, **__: next(times),
            False,
        )
    inputs = create_gaussians(70, 70, 5, dtype=torch.float32)
    actual = compute_derivatives(
        lambda *arguments: mixture_divergences(*arguments, fused=True),
        [tensor.to(device) for tensor in inputs],
    )
    expected = compute_derivatives(reference.mixture_divergences, [x.double() for x in inputs])
    assert measure_error(actual, expected) < 1e-4
    assert autotuners[0].best_config == tuning.TILES[winner]


@pytest.mark.cuda
def test_deterministic_mode_times_nothing(autotuners):
    torch.use_deterministic_algorithms(True)
    try:
        mixture_divergences(*(x.cuda() for x in create_gaussians(8, 8, 4, dtype=torch.float32)), 4)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not autotuners[0].cache
