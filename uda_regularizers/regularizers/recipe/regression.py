"""The recipe's term for regression: unbalanced transport of the features, and view consistency.

Matching the distributions would also match those of the labels. Transport with a relaxed source
marginal moves the target into the source's support, and lets it cover only a part of that. That
is right only if the target's labels are within the source's range. Labels with tails give no
reason to expect this, and the model may be extrapolating correctly, so the term is then off.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...precision import disable_autocast
from ...representations import Representations
from ..base import Term

_TRANSPORT_WEIGHT, _CONSISTENCY_WEIGHT = 0.45, 1.5
# The entropic regularization, relative to the total variance of the source's features.
_EPSILON = 0.1
# The exponent of the source's Sinkhorn update: 1 is balanced, and 0 leaves its marginal free.
_BALANCE, _SINKHORN_ROUNDS = 0.7, 6
# The term fades out between these kurtoses of the outputs. Uniform is 1.8, and Gaussian 3.
_BOUNDED_KURTOSIS, _UNBOUNDED_KURTOSIS = 2.3, 2.6
_MOMENTUM = 0.05
_MIN_VARIANCE = 1e-12


class SupportAlignment(nn.Module):
    """The term, in the unit of the task loss. It vanishes if the domains overlap.

    Attributes:
        moments: `(3, output_count)`, the running mean, variance and fourth central moment of the
            source's outputs.
    """

    moments: Tensor

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, output_count))

    @torch.no_grad()
    def update(self, outputs: Tensor) -> None:
        """Average in a batch of the source's `outputs`."""
        mean = outputs.mean(dim=0)
        squares = (outputs - self.moments[0].lerp(mean.to(self.moments), _MOMENTUM)).square()
        moments = torch.stack([mean, squares.mean(dim=0), squares.square().mean(dim=0)])
        updated = self.moments.lerp(moments.to(self.moments), _MOMENTUM)
        self.moments.copy_(updated.where(updated.isfinite().all(), self.moments))

    def compute_term(self, batch: Representations) -> Term:
        variances = self.moments[1].clamp_min(_MIN_VARIANCE)
        kurtosis, variance = (self.moments[2] / variances.square()).mean(), variances.mean()
        is_bounded = (_UNBOUNDED_KURTOSIS - kurtosis) / (_UNBOUNDED_KURTOSIS - _BOUNDED_KURTOSIS)
        transport, separation = compute_transport_cost(*batch.features())
        views = batch.get_matrix("augmented_logits"), batch.get_matrix("target_logits")
        consistency = F.mse_loss(*views) / variance
        unit = variance.sqrt() * (0 if batch.loss_slope is None else batch.loss_slope)
        loss = _TRANSPORT_WEIGHT * transport + _CONSISTENCY_WEIGHT * consistency
        return unit * separation * is_bounded.clamp(0, 1) * loss, {
            "transport": transport,
            "consistency": consistency,
            "domain_separation": separation,
            "output_kurtosis": kurtosis,
        }


def compute_transport_cost(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the relative cost, and how far the target is outside the support, from 0 to 1."""
    samples = torch.cat([source, target]) - source.mean(dim=0)
    norms, source_size = samples.square().sum(dim=1), len(source)
    with disable_autocast(samples):
        distances = norms[:, None] + norms[:source_size] - 2 * samples @ samples[:source_size].T
    distances = distances.clamp_min(0) / norms[:source_size].mean().clamp_min(_MIN_VARIANCE)
    within, between = distances[:source_size], distances[source_size:]
    with torch.no_grad():
        scores, potential = -between / _EPSILON, torch.zeros_like(between[0])
        for _ in range(_SINKHORN_ROUNDS):
            log_marginal = (scores + potential).log_softmax(dim=1).logsumexp(dim=0)
            potential = _BALANCE * (potential - log_marginal)
        plan = (scores + potential).softmax(dim=1)
        spacing = within.clone().fill_diagonal_(torch.inf).amin(dim=1).mean()
        ratio = between.amin(dim=1).mean() / spacing.clamp_min(_MIN_VARIANCE)
    return (plan * between).sum(dim=1).mean(), (ratio - 1).clamp(0, 1)
