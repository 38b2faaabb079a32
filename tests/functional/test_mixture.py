import functools
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference
from tests.helpers import compute_derivatives, create_gaussians, measure_error
from uda_regularizers.functional import mixture, mixture_divergences, mixture_log_prob


@pytest.fixture(params=["expansion", "blocked", "no_float64", "no_float64_blocked"])
def implementation(request, monkeypatch):
    if "blocked" in request.param:
        monkeypatch.setattr(mixture, "_BLOCK_ELEMENTS", 1)
        monkeypatch.setattr(mixture, "_MIN_BLOCK_SIZE", 2)
    if "no_float64" in request.param:
        monkeypatch.setattr(mixture, "_DEVICES_WITH_FLOAT64", ())
    return request.param


def assert_derivatives_match(function, reference_function, inputs, tolerance):
    expected_orders = compute_derivatives(
        reference_function, [tensor.double() for tensor in inputs]
    )
    for actual, expected in zip(
        compute_derivatives(function, inputs), expected_orders, strict=True
    ):
        assert measure_error(actual, expected) < tolerance


class OutputRecorder(TorchDispatchMode):
    def __init__(self):
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.tensors.append((result.dtype, result.numel()))
        return result


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5, 3), (4, 33, 17)])
def test_log_prob_and_two_derivatives_match_reference(implementation, shape):
    assert_derivatives_match(
        mixture_log_prob, reference.mixture_log_prob, create_gaussians(*shape), 1e-11
    )


@pytest.mark.parametrize("skew", [(0, 0), (0.3, 1e-6)])
def test_divergences_and_two_derivatives_match_reference(implementation, skew):
    function = functools.partial(mixture_divergences, num_source=4, skew=skew)
    reference_function = functools.partial(reference.mixture_divergences, num_source=4, skew=skew)
    assert_derivatives_match(function, reference_function, create_gaussians(11, 11, 3), 1e-11)


def test_log_prob_passes_gradcheck_and_gradgradcheck(implementation):
    inputs = [tensor.requires_grad_() for tensor in create_gaussians(5, 3, 2)]
    assert torch.autograd.gradcheck(mixture_log_prob, inputs)
    assert torch.autograd.gradgradcheck(mixture_log_prob, inputs)


def test_float32_matches_reference_at_small_std(implementation):
    inputs = create_gaussians(16, 16, 64, 1e-3, torch.float32)
    assert_derivatives_match(mixture_log_prob, reference.mixture_log_prob, inputs, 1e-4)


def test_log_prob_matches_reference_beyond_float64_expansion_range():
    inputs = create_gaussians(16, 16, 64, 1e-9)
    assert measure_error(mixture_log_prob(*inputs), reference.mixture_log_prob(*inputs)) < 1e-12


def test_no_float64_tensor_is_created_on_device_without_float64(monkeypatch):
    monkeypatch.setattr(mixture, "_DEVICES_WITH_FLOAT64", ())
    inputs = create_gaussians(5, 4, 3, dtype=torch.float32)
    with OutputRecorder() as recorder:
        compute_derivatives(mixture_log_prob, inputs)
    assert torch.float64 not in dict(recorder.tensors)


def test_no_intermediate_tensor_has_n_m_d_elements():
    inputs = create_gaussians(50, 60, 40)
    with OutputRecorder() as recorder:
        compute_derivatives(mixture_log_prob, inputs)
    assert max(size for _, size in recorder.tensors) <= 60 * (2 * 40 + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_under_autocast_give_accurate_float32(implementation, dtype):
    inputs = create_gaussians(6, 5, 4, dtype=dtype)
    with torch.autocast("cpu", dtype):
        value = mixture_log_prob(*inputs)
    assert value.dtype == torch.float32
    assert (
        measure_error(value, reference.mixture_log_prob(*(tensor.double() for tensor in inputs)))
        < 1e-6
    )


@pytest.mark.parametrize("seed", range(10))
def test_mixture_invariances_and_zero_self_divergence_hold(seed):
    torch.manual_seed(seed)
    n, m, d = torch.randint(1, 20, (3,)).tolist()
    z, mean, std = create_gaussians(n, m, d, 10 ** (torch.rand(()).item() * 3 - 2))
    value, permutation = mixture_log_prob(z, mean, std), torch.randperm(m)
    assert (
        measure_error(mixture_log_prob(z + 100, mean[permutation] + 100, std[permutation]), value)
        < 1e-8
    )
    assert measure_error(mixture_log_prob(z, mean.repeat(2, 1), std.repeat(2, 1)), value) < 1e-10
    scaled = mixture_log_prob(3 * z, 3 * mean, 3 * std) + d * torch.tensor(3.0).double().log()
    assert measure_error(scaled, value) < 1e-9
    duplicated = [tensor.repeat(2, 1) for tensor in (mean, mean, std)]
    assert mixture_divergences(*duplicated, m, skew=(0.2, 0)).abs().max() < 1e-9


def test_density_integrates_to_one():
    _, mean, std = create_gaussians(1, 5, 1)
    grid = torch.linspace(-15, 15, 3001, dtype=torch.float64)
    total = torch.trapezoid(mixture_log_prob(grid[:, None], mean, std).exp(), grid)
    assert total.item() == pytest.approx(1, abs=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_peak_memory_is_below_1_gb_at_batch_size_8192():
    program = """
import resource, torch
from uda_regularizers.functional import mixture_divergences
inputs = [(torch.rand(16384, 256) + 0.5).requires_grad_() for _ in range(3)]
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
mixture_divergences(*inputs, 8192).sum().backward()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 1e9


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2, 4), torch.ones(2, 4)), r"\(2, 3\), \(2, 4\)"),
        ((torch.ones(3), torch.ones(2, 3), torch.ones(2, 3)), r"got \(3,\)"),
        ((torch.ones(2, 3), torch.ones(0, 3), torch.ones(0, 3)), "at least one"),
        ((torch.ones(2, 3).long(), torch.ones(2, 3), torch.ones(2, 3)), "int64"),
    ],
)
def test_invalid_inputs_raise(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixture_log_prob(*inputs)


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("distance", [1.0, 1.9, 2.1, 30.0])
def test_derivatives_match_reference_around_float64_threshold(distance, precision):
    """Two tight clusters far from their mean give non-saturated weights and worst cancellation."""
    std = 1 + 0.01 * torch.rand(64, 256)
    mean = distance * (torch.arange(64) % 2 * 2 - 1)[:, None] + 0.05 * torch.randn(64, 256)
    inputs = [mean + torch.randn(64, 256), mean, std]
    torch.set_float32_matmul_precision(precision)
    try:
        actual = compute_derivatives(mixture_log_prob, inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = compute_derivatives(
        reference.mixture_log_prob, [tensor.double() for tensor in inputs]
    )
    assert all(measure_error(*pair) < 2e-4 for pair in zip(actual, expected, strict=True))
