"""Compares the formulas under `torch.compile` with eager mode and with the references."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import reference
from tests.helpers import compute_derivatives, measure_error
from tests.second_order.operators import (
    OPERATORS,
    compute_penalty_gradient,
    compute_reference_penalty_gradient,
    create_inputs,
)
from uda_regularizers.functional import spectral_penalty
from uda_regularizers.second_order import compute_differentiable_gradient

COMPILED_OPERATORS = [
    "batch_norm",
    "group_norm",
    "layer_norm",
    "silu",
    "gelu",
    "hardswish",
    "attention",
]


@pytest.fixture(autouse=True)
def _disable_tf32_and_reset_compiler():
    # After its recompilation limit, torch.compile would silently fall back to eager mode.
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", COMPILED_OPERATORS)
def test_compiled_second_derivative_equals_eager(device, name):
    inputs = create_inputs(name, torch.float32, device, torch.channels_last)
    compiled = compute_penalty_gradient(name, inputs, fused=True)
    assert measure_error(compiled, compute_penalty_gradient(name, inputs, fused=False)) < 1e-5
    assert measure_error(compiled, compute_reference_penalty_gradient(name, inputs)) < 1e-4


def test_fused_spectral_penalty_matches_per_domain_svd(device):
    features = torch.randn(23, 9, device=device)
    domains = torch.arange(23, device=device) % 4 // 2 * 5
    actual = compute_derivatives(
        lambda x: spectral_penalty(x, domains=domains, fused=True), [features]
    )
    expected = compute_derivatives(
        lambda x: sum(reference.spectral_penalty(x[domains == domain]) for domain in (0, 5)),
        [features.double()],
    )
    assert all(measure_error(*pair) < 1e-4 for pair in zip(actual, expected, strict=True))


@pytest.mark.cuda
@pytest.mark.parametrize("name", OPERATORS)
def test_rules_match_reference_on_cuda(name):
    inputs = create_inputs(name, torch.float32, "cuda")
    actual = compute_penalty_gradient(name, inputs, fused=False)
    assert measure_error(actual, compute_reference_penalty_gradient(name, inputs)) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_backend_second_derivative_matches_reference(backend, dropout):
    """With one-hot `v`, the output exposes the kernel's dropout mask, which the reference uses."""
    token_count, head_size = 37, 16
    q, k, v = (torch.randn(2, 3, token_count, head_size, device="cuda").half() for _ in range(3))

    def apply_fused_attention(q, k, v):
        torch.manual_seed(1)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)

    one_hot = F.pad(torch.eye(token_count, device="cuda"), (0, -token_count % head_size)).half()
    weight_chunks = [
        apply_fused_attention(q, k, chunk.expand_as(v).contiguous())
        for chunk in one_hot.split(head_size, dim=1)
    ]
    dropout_mask = (torch.cat(weight_chunks, dim=-1)[..., :token_count] != 0) / (1 - dropout)

    def apply_reference_attention(q, k, v):
        return ((q @ k.mT / head_size**0.5).softmax(-1) * dropout_mask) @ v

    results = []
    for function, dtype in (
        (apply_fused_attention, torch.float16),
        (apply_reference_attention, torch.float64),
    ):
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v)]
        gradients = compute_differentiable_gradient(
            function(*inputs).float().sin().sum(), inputs, fused=False
        )
        results.append(
            torch.autograd.grad(
                sum(gradient.float().square().sum() for gradient in gradients), inputs
            )
        )
    assert measure_error(*results) < 1e-2
