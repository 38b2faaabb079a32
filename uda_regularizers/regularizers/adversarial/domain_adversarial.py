"""DANN (Ganin et al. 2016)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .adversary import Adversary


@register_regularizer("dann")
class DomainAdversarial(Adversary):
    """The encoder maximizes the cross-entropy of a source-against-target discriminator.

    Reads both domains' features, `(batch_size, num_features)`. Several sources are pooled, and both
    domains count equally whatever their batch sizes.

    Args:
        weight: The factor of the encoder's loss, once ramped up.
        num_features: The number of features. Only use without `attach` needs it.
        hidden_sizes: The layer sizes of the discriminator.
        ramp_steps: The ramp's length: by default `total_steps`, or 1,000 without that.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        weight: float = 1.0,
        *,
        num_features: int | None = None,
        hidden_sizes: Sequence[int] = (256, 128),
        ramp_steps: int | None = None,
    ) -> None:
        super().__init__(weight, 1, num_features, hidden_sizes, ramp_steps)

    def compute(self, batch: Representations) -> Term:
        network, (source, target) = self.get_network(), batch.features()
        features = torch.cat([source, target])

        def compute_loss(scores: Tensor) -> Tensor:
            source_scores, target_scores = scores.split_with_sizes([len(source), len(target)])
            return (F.softplus(source_scores).mean() + F.softplus(-target_scores).mean()) / 2

        discriminator_loss = compute_loss(network(features.detach()))
        encoder_loss = -compute_loss(network(features, frozen=True))
        metrics = {"dann_loss": discriminator_loss}
        return self.combine_adversarial_losses(batch, discriminator_loss, encoder_loss), metrics
