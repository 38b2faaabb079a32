import pytest
import torch

from tests import reference
from tests.helpers import compute_derivatives, measure_error
from uda_regularizers.functional import spectral_penalty


@pytest.mark.parametrize("top_k", [1, 2, 9])
@pytest.mark.parametrize("shape", [(5, 12), (12, 5), (1, 4), (40, 40)])
def test_value_and_two_derivatives_match_svd(shape, top_k):
    inputs = [torch.randn(shape, dtype=torch.float64)]
    actual = compute_derivatives(lambda x: spectral_penalty(x, top_k), inputs)
    expected = compute_derivatives(lambda x: reference.spectral_penalty(x, top_k), inputs)
    assert max(map(measure_error, actual, expected)) < 1e-7


def test_spectral_penalty_passes_gradgradcheck():
    features = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: spectral_penalty(x, 2), features)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize(
    "features",
    [torch.zeros(6, 5), torch.ones(6, 5), torch.eye(6), torch.arange(6.0)[:, None] * torch.ones(5)],
    ids=["zero", "constant", "repeated", "rank_one"],
)
def test_degenerate_batches_match_svd_with_finite_gradient(features, top_k, dtype):
    value, gradients, _ = compute_derivatives(
        lambda x: spectral_penalty(x, top_k), [features.to(dtype)]
    )
    assert gradients[0].isfinite().all()
    expected = reference.spectral_penalty(features.double(), top_k)
    assert value[0].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_per_domain_penalty_matches_svd_at_random_shapes_and_scales(seed):
    torch.manual_seed(seed)
    n, d = torch.randint(2, 70, (2,)).tolist()
    features, domains = torch.randn(n, d) * 10.0 ** (2 * seed - 9), torch.randint(4, (n,))
    domain_features = [features[domains == domain].double() for domain in domains.unique()]
    expected = sum(map(reference.spectral_penalty, domain_features))
    assert measure_error(spectral_penalty(features, domains=domains), expected) < 1e-4
