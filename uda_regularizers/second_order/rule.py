"""The interface of a second-derivative rule.

An operator y = f(x_1, x_2, ...) has the backward pass g_i = J_i^T upstream. Given `tangents`, the
gradients with respect to each g_i, a formula returns those with respect to `upstream` and to each
saved tensor. None represents zero, both as a tangent and as a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Gradients = Sequence[Tensor | None]


class FormulaInputs(NamedTuple):
    """The arguments of a `Formula`."""

    upstream: Tensor
    saved: Sequence[Any]
    tangents: Sequence[Any]
    needs_grad: Sequence[bool]
    """Whether `upstream`, and then each saved tensor, requires a gradient."""
    fused: bool


Formula = Callable[[FormulaInputs], Gradients]

Saved = Sequence[Tensor | Callable[[], Tensor] | None]
"""A callable defers a tensor that can only be computed by running the node again."""

Rule = Callable[[Any], tuple[Saved, Formula]]
"""Maps an autograd node to the tensors to save and the formula."""
