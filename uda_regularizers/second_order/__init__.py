"""Efficient double backward.

The forward pass is unchanged. `compute_differentiable_gradient` computes the first derivative with
torch's fused backward kernels, and attaches this package's second-derivative rules to the results.
"""

from .gradient import compute_differentiable_gradient
from .graph import SecondDerivativeError

__all__ = ["SecondDerivativeError", "compute_differentiable_gradient"]
