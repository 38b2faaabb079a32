import pytest
import torch

from tests.helpers import measure_error
from uda_regularizers.second_order import compute_differentiable_gradient

from .operators import (
    OPERATORS,
    compute_loss,
    compute_penalty_gradient,
    compute_reference_penalty_gradient,
    create_inputs,
)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_penalty_gradient_matches_double_backward(name, layout):
    inputs = create_inputs(name, layout=layout)
    # Torch's hardsigmoid backward stores the constant 1/6 in float32.
    tolerance = 2e-7 if name == "hardsigmoid" else 1e-11
    for penalized in [slice(None), *(slice(i, i + 1) for i in range(len(inputs)))]:
        expected = compute_reference_penalty_gradient(name, inputs, penalized)
        assert (
            measure_error(compute_penalty_gradient(name, inputs, penalized), expected) < tolerance
        ), penalized


@pytest.mark.parametrize("name", OPERATORS)
def test_second_derivative_matches_finite_differences(name):
    """The equivalent of `gradgradcheck`: `gradcheck` of `compute_differentiable_gradient`."""

    def compute_gradient(*inputs):
        with torch.enable_grad():
            return compute_differentiable_gradient(compute_loss(name, inputs), inputs)

    # Perturb the bfloat16 values, which could tie or lie on a non-differentiable point.
    inputs = [
        (x.detach() + 0.01 * torch.rand_like(x)).requires_grad_() for x in create_inputs(name)
    ]
    assert torch.autograd.gradcheck(compute_gradient, inputs, fast_mode=True)
