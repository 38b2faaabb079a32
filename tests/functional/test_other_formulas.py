"""Compares the smaller formulas with references, and runs all formulas under `torch.func`."""

import pytest
import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import compute_derivatives, measure_error
from uda_regularizers import functional

DOMAINS = torch.tensor([0, 2, 1, 1, 0, 2, 2])
ONE_HOT = F.one_hot(DOMAINS).double()


def compute_entropy(probabilities):
    return -(probabilities * probabilities.log()).sum(dim=-1)


def compute_reference_confusion(logits, class_counts=None):
    probabilities = (logits / 2.5).softmax(dim=1)
    weights = 1 + (-compute_entropy(probabilities).detach()).exp()
    matrix = probabilities.T @ torch.diag(len(logits) * weights / weights.sum()) @ probabilities
    matrix = matrix / matrix.sum(dim=1, keepdim=True)
    confusions = matrix.sum(dim=1) - matrix.diagonal()
    return confusions.repeat_interleave(torch.tensor(class_counts or 1)).mean()


def compute_reference_mmd(x, y):
    def compute_mean_kernel(a, b):
        distances = (a[:, None] - b).square().sum(dim=2)
        return sum((-(10.0**power) * distances).exp() for power in range(-3, 4)).mean()

    return compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)


def compute_reference_coral(x, y):
    return (x.mean(0) - y.mean(0)).square().mean() + (x.T.cov() - y.T.cov()).square().mean()


def compute_reference_spread_gap(x, y):
    return 2 * ((y.T.cov().trace() / x.T.cov().trace()).log() / 2).tanh()


def create_domain_loss_case(loss, complement, reference_loss):
    def compute_loss(outputs):
        return functional.domain_loss(outputs, DOMAINS, loss, complement=complement)

    return (
        compute_loss,
        lambda x: reference_loss(x, 1 - ONE_HOT if complement else ONE_HOT),
        [(7, 3)],
    )


REFERENCE_DOMAIN_LOSSES = {
    "least_squares": lambda x, y: (x - y).square().mean(),
    "binary": lambda x, y: -(y * x.sigmoid().log() + (1 - y) * (1 - x.sigmoid()).log()).mean(),
    "softmax": lambda x, y: -(y / y.sum(1, keepdim=True) * x.softmax(1).log()).sum(1).mean(),
}
CASES = {
    "confusion": (functional.class_confusion, compute_reference_confusion, [(7, 4)]),
    "confusion_with_prior": (
        lambda x: functional.class_confusion(x, class_prior=torch.tensor([5, 2, 1, 0]) / 8),
        lambda x: compute_reference_confusion(x, [5, 2, 1, 0]),
        [(7, 4)],
    ),
    "information": (
        functional.prediction_information,
        lambda x: compute_entropy(x.softmax(1).mean(0)) - compute_entropy(x.softmax(1)).mean(),
        [(7, 4)],
    ),
    "mmd": (functional.mean_discrepancy, compute_reference_mmd, [(5, 3), (4, 3)]),
    "coral_tall": (functional.moment_distance, compute_reference_coral, [(6, 3), (4, 3)]),
    "coral_wide": (functional.moment_distance, compute_reference_coral, [(3, 9), (4, 9)]),
    "spread": (functional.spread_gap, compute_reference_spread_gap, [(5, 3), (4, 3)]),
    "distance": (
        lambda a, b: functional.squared_distance([a, b], [b, 2 * a]),
        lambda a, b: (a - b).square().sum() + (b - 2 * a).square().sum(),
        [(3, 2), (3, 2)],
    ),
    "spectral": (functional.spectral_penalty, reference.spectral_penalty, [(5, 4)]),
    "log_prob": (
        lambda z, m, s: functional.mixture_log_prob(z, m, s.exp()).sum(),
        lambda z, m, s: reference.mixture_log_prob(z, m, s.exp()).sum(),
        [(4, 2), (3, 2), (3, 2)],
    ),
    "divergences": (
        lambda z, m, s: functional.mixture_divergences(z, m, s.exp(), 2, skew=(0.1, 0)).sum(),
        lambda z, m, s: reference.mixture_divergences(z, m, s.exp(), 2, skew=(0.1, 0)).sum(),
        [(5, 2)] * 3,
    ),
} | {
    f"{loss}_{complement}": create_domain_loss_case(loss, complement, reference_loss)
    for loss, reference_loss in REFERENCE_DOMAIN_LOSSES.items()
    for complement in (False, True)
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_two_derivatives_match_reference(name):
    function, reference_function, shapes = CASES[name]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert (
        max(
            map(
                measure_error,
                compute_derivatives(function, inputs),
                compute_derivatives(reference_function, inputs),
            )
        )
        < 1e-9
    )


@pytest.mark.parametrize("name", CASES)
def test_grad_vmap_and_jvp_match_reference(name):
    function, reference_function, shapes = CASES[name]
    stacks = [torch.randn(3, *shape, dtype=torch.float64) for shape in shapes]
    points, tangents = (tuple(stack[index] for stack in stacks) for index in (0, 1))
    expected = [
        torch.func.grad(reference_function)(*arguments) for arguments in zip(*stacks, strict=True)
    ]
    assert measure_error(torch.func.vmap(torch.func.grad(function))(*stacks), expected) < 1e-9
    assert (
        measure_error(
            *(torch.func.jvp(f, points, tangents) for f in (function, reference_function))
        )
        < 1e-9
    )


def test_squared_norm_is_twice_differentiable_at_zero():
    inputs = [torch.zeros(3).double().requires_grad_(), torch.randn(2).double().requires_grad_()]
    assert torch.autograd.gradgradcheck(lambda *x: functional.squared_norm(x), inputs)


def test_class_confusion_is_finite_when_class_probability_underflows():
    logits = torch.tensor([[900.0, 0.0, -900.0], [0.0, 900.0, -900.0]], requires_grad=True)
    value = functional.class_confusion(logits)
    assert value.item() == pytest.approx(1 / 3)
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("batch_sizes", [(1, 4), (4, 1), (4, 4)])
def test_spread_gap_is_zero_for_single_sample_and_constant_features(batch_sizes):
    create_tensor = torch.ones if batch_sizes == (4, 4) else torch.randn
    inputs = [create_tensor(batch_size, 3).requires_grad_() for batch_size in batch_sizes]
    gap = functional.spread_gap(*inputs)
    assert gap == 0
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(gap, inputs))


def test_ramp_matches_published_formula():
    progress = torch.linspace(0, 1, 11, dtype=torch.float64)
    assert measure_error(functional.ramp(progress), 2 / (1 + (-10 * progress).exp()) - 1) < 1e-14


def test_with_gradient_penalty_matches_double_backward():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    x, y = torch.randn(5, 3), torch.arange(5) % 2

    def compute_loss(parameters):
        return F.cross_entropy(torch.func.functional_call(model, parameters, x), y)

    parameters = dict(model.named_parameters())
    gradients = torch.func.grad(functional.with_gradient_penalty(compute_loss, 0.3))(parameters)
    penalized = reference.add_gradient_penalty(compute_loss(parameters), model.parameters(), 0.3)
    assert (
        measure_error(gradients.values(), torch.autograd.grad(penalized, model.parameters())) < 1e-5
    )
