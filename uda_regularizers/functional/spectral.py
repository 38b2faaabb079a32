"""The sum of the largest squared singular values, computed with matrix products only.

Repeated squaring of a Gram matrix converges to its top eigenvector. Unlike an SVD, it cannot raise
a convergence error, has a finite gradient at repeated singular values, and needs no device sync.
"""

from typing import Any

import torch
from torch import Tensor

from .. import validation
from ..kernels import compile_formula, is_transform_active, should_fuse
from ..precision import disable_autocast, promote_to_float32

# Each iteration raises the matrix to the 8th power. At power p, each non-dominant eigenvalue adds a
# relative error below 1 / p, regardless of the eigenvalue gap.
_ITERATION_COUNTS = {torch.float32: 6, torch.float64: 12}


def spectral_penalty(
    features: Tensor, top_k: int = 1, *, domains: Tensor | None = None, fused: bool | None = None
) -> Tensor:
    """Return the sum of the `top_k` largest squared singular values of `features`.

    Twice differentiable.

    Args:
        features: shape `(n, d)`.
        top_k: the number of singular values.
        domains: the domain index of each sample, shape `(n,)`. If given, the penalty is computed
            per domain and summed.
        fused: whether to use one compiled computation for all domains. None selects it for CUDA
            inputs other than float64, if Triton is installed.

    Returns:
        A scalar, in float32 or wider.

    Raises:
        TypeError: if `features` is not a floating-point tensor, `top_k` is not an integer, or
            `domains` is not an integer tensor.
        ValueError: if a shape is invalid, `top_k` is below 1, or a domain index is negative.

    >>> spectral_penalty(torch.tensor([[3.0, 0.0], [0.0, 2.0]]))
    tensor(9.)
    """
    features = promote_to_float32(validation.validate_matrix("features", features))
    top_k = validation.validate_count("top_k", top_k)
    fused = should_fuse(features, fused)
    if domains is None:
        return _compute_penalty(features, top_k, None, fused)
    validation.validate_domain_indices(domains, features.shape[0], None)
    if validation.is_host_readable(domains) and features.is_cpu and not fused:
        domain_features = [features[domains == domain] for domain in domains.unique()]
        return torch.stack(
            [_compute_penalty(subset, top_k, None, fused) for subset in domain_features]
        ).sum()
    # The domain sizes are unknown on the host, so use one block-diagonal Gram matrix.
    domains = domains.to(features.device, non_blocking=True)
    return _compute_penalty(features, top_k, domains[:, None] == domains, fused)


def _compute_penalty(
    features: Tensor, top_k: int, same_domain: Tensor | None, fused: bool
) -> Tensor:
    if same_domain is None and features.shape[0] > features.shape[1]:
        features = features.T
    if top_k >= min(features.shape):
        return features.square().sum()
    if is_transform_active(features):
        return _approximate_low_rank(features, top_k, same_domain, early_stop=False).square().sum()
    return _SpectralPenalty.apply(features, top_k, same_domain, fused)


class _SpectralPenalty(torch.autograd.Function):
    """The gradient is twice the low-rank approximation, whose graph only double backward needs."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, top_k: int, same_domain: Tensor | None, fused: bool
    ) -> Tensor:
        early_stop = validation.is_host_readable(features) and not fused
        low_rank = compile_formula(_approximate_low_rank, fused)(
            features.detach(), top_k, same_domain, early_stop
        )
        ctx.save_for_backward(features, low_rank, same_domain)
        ctx.top_k = top_k
        return low_rank.square().sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, low_rank, same_domain = ctx.saved_tensors
        if torch.is_grad_enabled():
            low_rank = _approximate_low_rank(
                features, ctx.top_k, same_domain, validation.is_host_readable(features)
            )
        return 2 * upstream * low_rank, None, None, None


def _approximate_low_rank(
    features: Tensor, top_k: int, same_domain: Tensor | None, early_stop: bool
) -> Tensor:
    """Return the best rank-`top_k` approximation of each domain's features.

    `same_domain[i, j]` is whether samples i and j have the same domain; None means one domain.
    """
    with disable_autocast(features):
        approximation = _compute_top_projector(features, same_domain, early_stop) @ features
        for _ in range(1, top_k):
            residual = features - approximation
            approximation = (
                approximation + _compute_top_projector(residual, same_domain, early_stop) @ residual
            )
        return approximation


def _compute_top_projector(
    features: Tensor, same_domain: Tensor | None, early_stop: bool
) -> Tensor:
    """Return v v^T for each domain's top left singular vector v.

    `early_stop` ends the iteration on convergence, which reads a tensor on the host.
    """
    scaled = features / _replace_zeros(features.detach().abs().amax())
    power = scaled @ scaled.T
    if same_domain is not None:
        power = power * same_domain
    power = power / _sum_by_domain(power.diagonal(), same_domain)
    for _ in range(_ITERATION_COUNTS[features.dtype]):
        # A unit-trace matrix has rank one if its square also has unit trace.
        has_converged = early_stop and bool(power.detach().square().sum() > 0.999)
        for _ in range(3):
            power = power @ power
        power = power / _sum_by_domain(power.diagonal(), same_domain)
        if has_converged:
            break
    # If the top eigenvalue is repeated, `power` spans its eigenspace, and every nonzero column is
    # an eigenvector.
    diagonal = power.detach().diagonal()
    pivot_index = (diagonal if same_domain is None else diagonal * same_domain).argmax(
        dim=-1, keepdim=True
    )
    vector = power.gather(1, pivot_index.expand(power.shape[0], 1))
    projector = vector * vector.T / _sum_by_domain(vector[:, 0].square(), same_domain)
    return projector if same_domain is None else projector * same_domain


def _sum_by_domain(diagonal: Tensor, same_domain: Tensor | None) -> Tensor:
    """Return, for each sample, the sum of `diagonal` over its domain, or 1 if that sum is 0."""
    return _replace_zeros(
        (diagonal if same_domain is None else diagonal * same_domain).sum(dim=-1, keepdim=True)
    )


def _replace_zeros(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1.0, divisor)
