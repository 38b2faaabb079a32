import functools

import pytest
import torch

from tests import reference
from tests.helpers import compute_derivatives, create_gaussians, measure_error
from uda_regularizers.functional import mixture_divergences, mixture_log_prob
from uda_regularizers.kernels import mixture, mixture_launch, should_fuse

fused_log_prob = functools.partial(mixture_log_prob, fused=True)


def assert_derivatives_match(function, reference_function, inputs, tolerance):
    actual = compute_derivatives(function, inputs)
    expected = compute_derivatives(reference_function, [tensor.double() for tensor in inputs])
    for order, (actual_tensors, expected_tensors) in enumerate(zip(actual, expected, strict=True)):
        for index, pair in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
            assert measure_error(*pair) < tolerance, (order, index)


def bind_num_source(function, num_source, **options):
    return lambda *inputs: function(*inputs, num_source, **options)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 2), (33, 67, 7), (70, 9, 17), (5, 150, 45)])
def test_log_prob_and_two_derivatives_match_reference(device, shape):
    inputs = [tensor.to(device) for tensor in create_gaussians(*shape, 2.0, torch.float32)]
    assert_derivatives_match(fused_log_prob, reference.mixture_log_prob, inputs, 3e-5)


@pytest.mark.parametrize(("batch_size", "num_source", "d"), [(2, 1, 3), (37, 5, 6), (71, 66, 35)])
def test_divergences_and_two_derivatives_match_reference(device, batch_size, num_source, d):
    inputs = [
        tensor.to(device)
        for tensor in create_gaussians(batch_size, batch_size, d, 2.0, torch.float32)
    ]
    function = bind_num_source(mixture_divergences, num_source, fused=True)
    assert_derivatives_match(
        function, bind_num_source(reference.mixture_divergences, num_source), inputs, 3e-5
    )


@pytest.mark.parametrize("skew", [(0.3, 0.01), (0.0, 0.5), (1e-6, 0.0)])
@pytest.mark.parametrize("scale", [2.0, 0.1])
def test_skewed_divergences_match_reference(device, skew, scale):
    inputs = [tensor.to(device) for tensor in create_gaussians(37, 37, 2, scale, torch.float32)]
    function = bind_num_source(mixture_divergences, 14, skew=skew, fused=True)
    assert_derivatives_match(
        function, bind_num_source(reference.mixture_divergences, 14, skew=skew), inputs, 1e-4
    )


def test_split_reduction_matches_reference(device, monkeypatch):
    """With `num_source=1`, most programs of the source mixture have no component to reduce."""
    monkeypatch.setattr(mixture_launch, "_MIN_CHUNKS_PER_PROGRAM", 1)
    inputs = [tensor.to(device) for tensor in create_gaussians(135, 135, 3, 2.0, torch.float32)]
    function = bind_num_source(mixture_divergences, 1, fused=True)
    assert_derivatives_match(
        function, bind_num_source(reference.mixture_divergences, 1), inputs, 3e-5
    )


@pytest.mark.parametrize("scale", [1.0, 1e-3], ids=["separated", "overlapping"])
def test_kernels_match_reference_at_small_std(device, scale):
    z, mean, std = create_gaussians(40, 40, 19, 1e-3 / scale)
    inputs = [
        tensor.float().to(device) for tensor in (z * scale + 3, mean * scale + 3, std * scale)
    ]
    assert_derivatives_match(fused_log_prob, reference.mixture_log_prob, inputs, 1e-4)
    function = bind_num_source(mixture_divergences, 17, fused=True)
    assert_derivatives_match(
        function, bind_num_source(reference.mixture_divergences, 17), inputs, 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_accumulate_in_float32(device, dtype):
    inputs = [tensor.to(device) for tensor in create_gaussians(9, 11, 21, 2.0, dtype)]
    value = fused_log_prob(*inputs)
    assert value.dtype == torch.float32
    assert (
        measure_error(value, reference.mixture_log_prob(*(tensor.double() for tensor in inputs)))
        < 1e-6
    )
    assert_derivatives_match(fused_log_prob, reference.mixture_log_prob, inputs, 1e-2)


def test_strided_inputs_match_reference(device):
    z, mean, std = (tensor.to(device) for tensor in create_gaussians(6, 7, 10, 2.0, torch.float32))
    inputs = [z.T.contiguous().T[:, :5], mean[:, ::2], std[:1, :5].expand(7, 5)]
    assert_derivatives_match(fused_log_prob, reference.mixture_log_prob, inputs, 3e-5)


def test_nan_propagates(device):
    z, mean, std = (tensor.to(device) for tensor in create_gaussians(4, 5, 3, 1.0, torch.float32))
    mean[2, 1] = torch.nan
    assert fused_log_prob(z, mean, std).isnan().all()


def test_third_derivative_and_float64_raise(device):
    z, mean, std = (tensor.to(device) for tensor in create_gaussians(2, 2, 2, 1.0, torch.float32))
    result = fused_log_prob(z.requires_grad_(), mean, std)
    for _ in range(2):
        (result,) = torch.autograd.grad(result.sum(), z, create_graph=True)
    with pytest.raises(RuntimeError, match="fused=False"):
        result.sum().backward()
    with pytest.raises(TypeError, match="float64"):
        fused_log_prob(z.double(), mean, std)


@pytest.mark.parametrize("num_source", [0, 2])
def test_operators_pass_opcheck(device, num_source):
    assert mixture.compute_mixture_value, "importing the module registers the operators"
    operators, settings = torch.ops.uda_regularizers, (num_source, [0.1, 0.0])
    detached_inputs = [
        tensor.to(device) for tensor in create_gaussians(5, 5, 3, 1.0, torch.float32)
    ]
    inputs = [tensor.clone().requires_grad_() for tensor in detached_inputs]
    value, statistics = operators.mixture_value(*detached_inputs, *settings)
    upstream, direction = torch.randn_like(value), torch.randn(15, 3, device=device)
    torch.library.opcheck(operators.mixture_value, (*inputs, *settings))
    torch.library.opcheck(operators.mixture_gradient, (*inputs, upstream, statistics, *settings))
    torch.library.opcheck(
        operators.mixture_curvature, (*detached_inputs, upstream, direction, *settings)
    )


def test_compiles_into_one_graph_under_autocast(device):
    inputs = [
        tensor.to(device).requires_grad_()
        for tensor in create_gaussians(8, 8, 4, 1.0, torch.float32)
    ]
    function = bind_num_source(mixture_divergences, 3, fused=True)
    with torch.autocast(device, torch.bfloat16):
        value = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)
    expected = reference.mixture_divergences(*inputs, 3)
    assert measure_error(value, expected) < 1e-5
    assert (
        measure_error(*(torch.autograd.grad(result.sum(), inputs) for result in (value, expected)))
        < 1e-5
    )


def test_torch_func_falls_back_to_unfused_implementation(device):
    z, mean, std = (tensor.to(device) for tensor in create_gaussians(4, 5, 3, 1.0, torch.float32))
    actual, expected = (
        torch.func.hessian(lambda z, f=f: f(z, mean, std).sum())(z)
        for f in (fused_log_prob, reference.mixture_log_prob)
    )
    assert measure_error(actual, expected) < 1e-5


def test_should_fuse_depends_on_override_device_dtype_and_triton(device, monkeypatch):
    tensor = torch.ones(1, device=device)
    assert should_fuse(tensor, None) == tensor.is_cuda
    assert should_fuse(tensor, True)
    assert not should_fuse(tensor, False)
    assert not should_fuse(tensor, None, tensor.double())
    monkeypatch.setattr("uda_regularizers.kernels._HAS_TRITON", False)
    assert not should_fuse(tensor, None)


@pytest.mark.cuda
@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_large_inputs_are_accurate_and_deterministic(scale):
    inputs = [tensor.cuda() for tensor in create_gaussians(1500, 1500, 96, scale, torch.float32)]
    function = bind_num_source(mixture_divergences, 700)
    assert_derivatives_match(
        function, bind_num_source(reference.mixture_divergences, 700), inputs, 2e-3
    )
    runs = [
        [tensor for order in compute_derivatives(function, inputs) for tensor in order]
        for _ in range(3)
    ]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@pytest.mark.cuda
def test_offsets_beyond_int32_match_reference():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    z = torch.randn(2**22 + 99, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mean, std = torch.randn(3, 512, device="cuda"), torch.rand(3, 512, device="cuda") + 1
    value = mixture_log_prob(z, mean, std)
    (gradient,) = torch.autograd.grad(value.sum(), z)
    tail = z[-50:].detach().double().requires_grad_()
    expected = reference.mixture_log_prob(tail, mean.double(), std.double())
    assert measure_error(value[-50:], expected) < 1e-5
    assert measure_error(gradient[-50:], torch.autograd.grad(expected.sum(), tail)) < 1e-2


@pytest.mark.cuda
def test_memory_is_linear_in_batch_size():
    def measure_peak_bytes(batch_size):
        inputs = [
            tensor.cuda()
            for tensor in create_gaussians(batch_size, batch_size, 16, 1.0, torch.float32)
        ]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compute_derivatives(bind_num_source(mixture_divergences, batch_size // 2), inputs)
        return torch.cuda.max_memory_allocated() - before

    assert measure_peak_bytes(65536) < 4.5 * measure_peak_bytes(16384)
