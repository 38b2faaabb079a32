"""MIAN's single discriminator over all domains (Park and Lee 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import validation
from ...functional.discriminator import LOSSES, compute_one_hot_loss
from ...representations import Representations
from ..base import Term
from ..registry import register_regularizer
from .adversary import Adversary


@register_regularizer("mian")
class InformationDiscriminator(Adversary):
    """Minimizes the information that the features carry about their domain, one of N + 1.

    Reads both domains' features, `(batch_size, num_features)`, and `domains`.

    Args:
        weight: The factor of the encoder's loss, once ramped up.
        num_sources: N. Above 1, each call needs `domains`.
        loss: "least_squares", "binary" or "softmax". Every sample counts equally.
        num_features: The number of features. Only use without `attach` needs it.
        hidden_sizes: The layer sizes of the discriminator.
        ramp_steps: The ramp's length: by default `total_steps`, or 1,000 without that.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        weight: float = 0.1,
        *,
        num_sources: int = 1,
        loss: str = "least_squares",
        num_features: int | None = None,
        hidden_sizes: Sequence[int] = (256, 128),
        ramp_steps: int | None = None,
    ) -> None:
        num_sources = validation.validate_count("num_sources", num_sources)
        super().__init__(weight, num_sources + 1, num_features, hidden_sizes, ramp_steps)
        self.num_sources = num_sources
        self.loss = validation.validate_choice("loss", loss, LOSSES)

    def compute(self, batch: Representations) -> Term:
        network, features = self.get_network(), torch.cat(batch.features())
        labels = self._create_labels(batch)
        discriminator_loss = compute_one_hot_loss(
            network(features.detach()), labels, self.loss, False
        )
        encoder_loss = compute_one_hot_loss(network(features, frozen=True), labels, self.loss, True)
        metrics = {"discriminator_loss": discriminator_loss, "domain_confusion": encoder_loss}
        return self.combine_adversarial_losses(batch, discriminator_loss, encoder_loss), metrics

    def _create_labels(self, batch: Representations) -> Tensor:
        """Return one-hot labels, in which the target has the last column."""
        if batch.domains is None and self.num_sources > 1:
            raise ValueError(
                f"Expected each source sample's domain, as num_sources={self.num_sources}, got "
                "None. Write uda(loss, domains=...)."
            )
        domains = batch.get_joint_domains(self.num_sources)
        output_indices = torch.arange(self.num_sources + 1, device=domains.device)
        return domains[:, None] == output_indices.roll(-1)

    def extra_repr(self) -> str:
        return f"weight={self.weight}, num_sources={self.num_sources}, loss={self.loss!r}"
