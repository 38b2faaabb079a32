"""Wasserstein-distance guided alignment (Shen et al. 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import validation
from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .adversary import Adversary

# Keeps the square root differentiable where every unit of the critic is inactive.
_EPSILON = 1e-12


@register_regularizer("wd")
class WassersteinAlignment(Adversary):
    """The encoder minimizes a critic's estimate of the Wasserstein distance between the domains.

    Reads both domains' features, `(batch_size, num_features)`. The critic takes one step for each
    step of the model, through the same optimizer.

    Args:
        weight: The factor of the encoder's loss, once ramped up.
        slope_weight: The factor of the penalty that keeps the norm of the critic's input gradient
            at 1 between source and target samples.
        num_features: The number of features. Only use without `attach` needs it.
        hidden_sizes: The layer sizes of the critic.
        ramp_steps: The ramp's length: by default `total_steps`, or 1,000 without that.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        weight: float = 0.1,
        *,
        slope_weight: float = 10.0,
        num_features: int | None = None,
        hidden_sizes: Sequence[int] = (256, 128),
        ramp_steps: int | None = None,
    ) -> None:
        super().__init__(weight, 1, num_features, hidden_sizes, ramp_steps)
        self.slope_weight = validation.validate_non_negative("slope_weight", slope_weight)

    def compute(self, batch: Representations) -> Term:
        network, (source, target) = self.get_network(), batch.features()
        features = torch.cat([source, target])

        def compute_score_difference(scores: Tensor) -> Tensor:
            source_scores, target_scores = scores.split_with_sizes([len(source), len(target)])
            return source_scores.mean() - target_scores.mean()

        # The samples are in random order, so evenly spaced coefficients replace random ones.
        pair_count = min(len(source), len(target))
        coefficients = (
            torch.arange(pair_count, dtype=source.dtype, device=source.device) + 0.5
        ) / pair_count
        interpolates = (
            source[:pair_count].detach().lerp(target[:pair_count].detach(), coefficients[:, None])
        )
        gradient_norms = (
            network.compute_input_gradient(interpolates).square().sum(dim=1) + _EPSILON
        ).sqrt()
        penalty = self.slope_weight * (gradient_norms - 1).square().mean()
        critic_loss = penalty - compute_score_difference(network(features.detach()))
        # The same optimum, with a curvature at which SGD is stable at the model's learning rate.
        critic_loss = critic_loss / max(self.slope_weight, 1)
        distance = compute_score_difference(network(features, frozen=True))
        metrics = {"wasserstein_distance": distance}
        return self.combine_adversarial_losses(batch, critic_loss, distance), metrics
