"""Distances between two batches of features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import validation
from ..precision import disable_autocast, promote_to_float32

KERNEL_RATES = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
# Kernel values below e^-60 are negligible in the sum, and subnormal arithmetic is slow.
_NEGLIGIBLE_EXPONENT = -60.0
_NEGLIGIBLE_VARIANCE = 1e-12


def mean_discrepancy(
    source: Tensor, target: Tensor, rates: Sequence[float] = KERNEL_RATES
) -> Tensor:
    """Return the squared maximum mean discrepancy (MMD) between two batches.

    MMD^2 = mean k(s, s') + mean k(t, t') - 2 mean k(s, t) over all pairs of source samples s and
    target samples t, with k(x, y) = sum_r exp(-r ‖x - y‖^2).

    Args:
        source: source features, shape `(n, d)`.
        target: target features, shape `(m, d)`.
        rates: the coefficient r of each Gaussian kernel; at least one.

    Returns:
        A scalar, in float32 or wider.

    Raises:
        TypeError: if `source` or `target` is not a floating-point tensor.
        ValueError: if either is not a non-empty matrix, or their feature counts differ.

    >>> mean_discrepancy(torch.zeros(2, 1), torch.ones(3, 1), rates=[1.0])
    tensor(1.2642)
    """
    source, target = map(promote_to_float32, validation.validate_feature_pair(source, target))
    samples = torch.cat([source, target])
    samples = samples - samples.detach().mean(dim=0)
    signed_weights = torch.cat(
        [torch.ones_like(source[:, 0]) / len(source), -torch.ones_like(target[:, 0]) / len(target)]
    )
    with disable_autocast(samples):
        gram = samples @ samples.T
        # Reading the norms from `gram` makes the diagonal of `squared_distances` exactly 0.
        squared_norms = gram.diagonal()
        squared_distances = (squared_norms[:, None] + squared_norms - 2 * gram).clamp_min(0)
        first_kernel, *other_kernels = (
            (-rate * squared_distances).clamp_min(_NEGLIGIBLE_EXPONENT).exp() for rate in rates
        )
        return signed_weights @ sum(other_kernels, first_kernel) @ signed_weights


def moment_distance(source: Tensor, target: Tensor) -> Tensor:
    """Return the CORAL distance between the means and covariances of two batches.

    ‖mean_s - mean_t‖^2 / d + ‖cov_s - cov_t‖_F^2 / d^2, with unbiased covariances.

    Args:
        source: source features, shape `(n, d)`.
        target: target features, shape `(m, d)`.

    Returns:
        A scalar, in float32 or wider.

    Raises:
        TypeError: if `source` or `target` is not a floating-point tensor.
        ValueError: if either is not a non-empty matrix, or their feature counts differ.

    >>> moment_distance(torch.zeros(2, 1), torch.tensor([[0.0], [2.0]]))
    tensor(5.)
    """
    source, target = map(promote_to_float32, validation.validate_feature_pair(source, target))
    means = [batch.mean(dim=0) for batch in (source, target)]
    source, target = (
        (batch - mean) / max(len(batch) - 1, 1) ** 0.5
        for batch, mean in zip((source, target), means, strict=True)
    )
    feature_count = source.shape[1]
    with disable_autocast(source):
        if len(source) + len(target) < feature_count:
            # The same sum from the Gram matrices, which are smaller than the covariances here.
            pairs = ((source, source), (target, target), (source, target))
            within_source, within_target, between_domains = (
                (a @ b.T).square().sum() for a, b in pairs
            )
            squared_error = within_source + within_target - 2 * between_domains
        else:
            squared_error = (source.T @ source - target.T @ target).square().sum()
    return (means[0] - means[1]).square().mean() + squared_error / feature_count**2


def spread_gap(source: Tensor, target: Tensor) -> Tensor:
    """Return the relative difference between the total variances of two batches.

    2 (var_t - var_s) / (var_t + var_s), where var is the trace of the unbiased covariance.

    Args:
        source: source features, shape `(n, d)`.
        target: target features, shape `(m, d)`.

    Returns:
        A scalar in [-2, 2], in float32 or wider. It is 0 if either batch has a single sample,
        whose variance is undefined.

    Raises:
        TypeError: if `source` or `target` is not a floating-point tensor.
        ValueError: if either is not a non-empty matrix, or their feature counts differ.

    >>> spread_gap(torch.tensor([[0.0], [3.0]]), torch.tensor([[5.0], [6.0]]))
    tensor(-1.6000)
    """
    source, target = map(promote_to_float32, validation.validate_feature_pair(source, target))
    source_variance, target_variance = (
        (batch - batch.mean(dim=0)).square().sum() / max(len(batch) - 1, 1)
        for batch in (source, target)
    )
    scale = 2 if min(len(source), len(target)) > 1 else 0
    return (
        scale
        * (target_variance - source_variance)
        / (target_variance + source_variance + _NEGLIGIBLE_VARIANCE)
    )
