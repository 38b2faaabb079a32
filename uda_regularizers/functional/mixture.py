"""Densities of uniform mixtures of diagonal Gaussians, and the KL estimates built on them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import validation
from ..kernels import should_fuse
from ..precision import disable_autocast
from ._blocked import map_in_blocks

_BLOCK_ELEMENTS = 2**21
_MIN_BLOCK_SIZE = 64
_DEVICES_WITH_FLOAT64 = ("cpu", "cuda")
# The quadratic expansion cancels terms of magnitude sum((mean / std)^2). Up to _MAX_FLOAT32_TERM
# per dimension, float32 loses two bits relative to the direct formula. Above _MAX_FLOAT64_TERM, the
# float64 error exceeds 1e-4.
_MAX_FLOAT32_TERM, _MAX_FLOAT64_TERM = 4, 1e12
# Below this std, the powers of 1 / std in the second derivative would overflow float32.
_MIN_FLOAT32_STD = 1e-4
# Weights below e^-60 are negligible in the sum, and subnormals slow the matrix products severely.
_NEGLIGIBLE_LOGIT = -60.0


def mixture_log_prob(z: Tensor, mean: Tensor, std: Tensor, *, fused: bool | None = None) -> Tensor:
    """Return the log density of `z` under a uniform mixture of diagonal Gaussians.

    log (1/m) sum_j N(z_i; mean_j, diag std_j^2). Twice differentiable, with memory linear in n
    and m.

    Args:
        z: the points to evaluate, shape `(n, d)`.
        mean: component means, shape `(m, d)`.
        std: positive component standard deviations, shape `(m, d)`.
        fused: whether to use the Triton kernels. None selects them for CUDA inputs other than
            float64, if Triton is installed.

    Returns:
        Log densities of shape `(n,)`, in float32 or wider.

    Raises:
        TypeError: if an input is not a floating-point tensor, or is float64 with `fused=True`.
        ValueError: if an input is not a non-empty matrix, or the shapes or devices do not match.

    >>> mixture_log_prob(torch.zeros(1, 2), torch.zeros(3, 2), torch.ones(3, 2))
    tensor([-1.8379])
    """
    _validate_inputs(z, mean, std)
    if should_fuse(z, fused, mean, std):
        return _compute_fused(z, mean, std, 0, (0.0, 0.0))
    (log_density,) = _compute_log_densities(z, mean, std, [mean.shape[0]])
    return (log_density - 0.5 * math.log(2 * math.pi) * z.shape[1]).to(
        _get_result_dtype(z, mean, std)
    )


def mixture_divergences(
    sample: Tensor,
    mean: Tensor,
    std: Tensor,
    num_source: int,
    *,
    skew: tuple[float, float] = (0.0, 0.0),
    fused: bool | None = None,
) -> Tensor:
    """Return batch estimates of KL(target, source) and KL(source, target).

    Each domain is the uniform mixture of its Gaussians, and KL(p, q) is the mean of log p - log q
    over the samples of p. The two estimates sum to Jeffreys' divergence.

    Args:
        sample: shape `(n, d)`; `sample[i]` is drawn from N(mean_i, diag std_i^2).
        mean: component means, shape `(n, d)`.
        std: positive component standard deviations, shape `(n, d)`.
        num_source: the number of leading samples that belong to the source; the rest are target.
        skew: a value a in [0, 1) for each estimate. It replaces KL(p, q) with
            KL(p, (1 - a) q + a p), which bounds each sample's log ratio by -log a.
        fused: whether to use the Triton kernels, as in `mixture_log_prob`.

    Returns:
        `[KL(target, source), KL(source, target)]`, shape `(2,)`, in float32 or wider.

    Raises:
        TypeError: if an input is not a floating-point tensor or is float64 with `fused=True`, or
            `num_source` is not an integer.
        ValueError: if the shapes or devices do not match, `num_source` is outside [1, n - 1], or
            a skew is outside [0, 1).

    >>> mean = torch.tensor([[0.0], [2.0]])
    >>> mixture_divergences(mean, mean, torch.ones(2, 1), num_source=1)
    tensor([2., 2.])
    """
    _validate_inputs(sample, mean, std)
    sample_count = sample.shape[0]
    if (
        sample_count != mean.shape[0]
        or validation.validate_count("num_source", num_source) >= sample_count
    ):
        raise ValueError(
            "Expected one sample per Gaussian and at least one target sample, got "
            f"{sample_count} samples, {mean.shape[0]} Gaussians and num_source={num_source}."
        )
    if not all(0 <= fraction < 1 for fraction in skew):
        raise ValueError(f"Expected skew to be two values in [0, 1), got {skew}.")
    if should_fuse(sample, fused, mean, std):
        return _compute_fused(sample, mean, std, num_source, skew)
    mixture_sizes = [num_source, sample_count - num_source]
    source_log_density, target_log_density = _compute_log_densities(
        sample, mean, std, mixture_sizes
    )
    source_log_ratio, target_log_ratio = (target_log_density - source_log_density).split_with_sizes(
        mixture_sizes
    )
    divergences = [
        _apply_skew(target_log_ratio, skew[0]).mean(),
        _apply_skew(-source_log_ratio, skew[1]).mean(),
    ]
    return torch.stack(divergences).to(_get_result_dtype(sample, mean, std))


def _apply_skew(log_ratio: Tensor, skew: float) -> Tensor:
    """Convert log(p / q) to log(p / ((1 - skew) q + skew p))."""
    if not skew:
        return log_ratio
    return F.logsigmoid(log_ratio + (math.log(skew) - math.log1p(-skew))) - math.log(skew)


def _validate_inputs(z: Tensor, mean: Tensor, std: Tensor) -> None:
    for name, tensor in (("z", z), ("mean", mean), ("std", std)):
        validation.validate_matrix(name, tensor)
    if mean.shape != std.shape or z.shape[1] != mean.shape[1]:
        raise ValueError(
            "Expected shapes (n, d), (m, d) and (m, d) for z, mean and std, got "
            f"{tuple(z.shape)}, {tuple(mean.shape)} and {tuple(std.shape)}."
        )
    if not z.device == mean.device == std.device:
        raise ValueError(
            f"Expected z, mean and std on one device, got {z.device}, {mean.device} and "
            f"{std.device}."
        )


def _compute_fused(
    z: Tensor, mean: Tensor, std: Tensor, num_source: int, skew: Sequence[float]
) -> Tensor:
    from ..kernels.mixture import compute_mixture_value

    return compute_mixture_value(z, mean, std, num_source, skew)


def _get_result_dtype(*tensors: Tensor) -> torch.dtype:
    return (
        torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    )


def _compute_log_densities(
    z: Tensor, mean: Tensor, std: Tensor, mixture_sizes: list[int]
) -> Sequence[Tensor]:
    """Return the log density of `z` under each mixture, up to an additive constant.

    `mixture_sizes` splits the components into consecutive mixtures.
    """
    z, mean, std = (tensor.to(_get_result_dtype(z, mean, std)) for tensor in (z, mean, std))
    origin = mean.detach().mean(dim=0)
    if (dtype := _select_expansion_dtype(mean.detach() - origin, std.detach())) is not None:
        origin = origin.to(dtype)
        coefficients = _compute_coefficients(mean - origin, std.to(dtype))
        block_size = max(_BLOCK_ELEMENTS // max(mixture_sizes), _MIN_BLOCK_SIZE)
        return map_in_blocks(
            _evaluate_expansion,
            block_size,
            z - origin,
            *coefficients.split_with_sizes(mixture_sizes),
        )
    components = torch.stack([mean, std], dim=1).split_with_sizes(mixture_sizes)
    return map_in_blocks(_evaluate_direct, max(_BLOCK_ELEMENTS // mean.numel(), 1), z, *components)


def _select_expansion_dtype(mean: Tensor, std: Tensor) -> torch.dtype | None:
    """Return the narrowest dtype with a tolerable cancellation error; None: use the direct form."""
    if mean.device.type not in _DEVICES_WITH_FLOAT64:
        return None
    if not validation.is_host_readable(mean):
        return torch.float64
    max_term = (mean / std).square().sum(dim=1).max().item()
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    if (
        precision in ("none", "ieee")
        and max_term <= _MAX_FLOAT32_TERM * mean.shape[1]
        and std.min() > _MIN_FLOAT32_STD
    ):
        return mean.dtype
    return None if max_term > _MAX_FLOAT64_TERM else torch.float64


def _compute_coefficients(mean: Tensor, std: Tensor) -> Tensor:
    """Return the coefficients of z^2, z and 1 in each component's log density."""
    precision = std.pow(-2)
    linear = mean * precision
    constant = torch.addcmul(std.log(), mean, linear, value=0.5).sum(dim=1, keepdim=True)
    return torch.cat([-0.5 * precision, linear, -constant], dim=1)


def _evaluate_expansion(z: Tensor, *mixtures: Tensor) -> list[Tensor]:
    """Return the log densities of `z`, with one matrix product per mixture."""
    powers = torch.cat([z * z, z, torch.ones_like(z[:, :1])], dim=1)
    with disable_autocast(z):
        return [_log_mean_exp_(powers @ coefficients.T) for coefficients in mixtures]


def _evaluate_direct(z: Tensor, *mixtures: Tensor) -> list[Tensor]:
    log_densities = []
    for mixture in mixtures:
        mean, std = mixture.unbind(dim=1)
        energy = ((z[:, None] - mean) / std).square().sum(dim=2)
        log_densities.append(_log_mean_exp_(-0.5 * energy - std.log().sum(dim=1)))
    return log_densities


def _log_mean_exp_(logits: Tensor) -> Tensor:
    """Return log(mean(exp(logits))) over dimension 1, overwriting `logits`.

    The backward pass is a single product with the saved weights.
    """
    max_logit = logits.detach().amax(dim=1)
    with torch.no_grad():
        logits.sub_(max_logit[:, None]).clamp_min_(_NEGLIGIBLE_LOGIT)
    return logits.exp_().sum(dim=1).log() + (max_logit - math.log(logits.shape[1]))
