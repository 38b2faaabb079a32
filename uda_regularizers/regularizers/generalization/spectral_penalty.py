"""The decaying batch spectral penalty of MIAN-gamma (Park and Lee 2021)."""

import torch

from ... import validation
from ...functional import spectral_penalty
from ...representations import Representations
from ..base import Regularizer, Term
from ..registry import register_regularizer

DEFAULT_DECAY_STEPS = 10_000


@register_regularizer("spectral")
class SpectralPenalty(Regularizer):
    """Penalizes the top squared singular values of each domain's features.

    Reads both domains' features, `(batch_size, num_features)`, and `domains`.

    Args:
        weight: The factor at the first step.
        top_k: The number of singular values for each domain.
        decay: Decay the weight over `total_steps`, or over 10,000 steps without that.
        fused: Overrides the choice between one compiled computation and the unfused path.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self, weight: float = 1e-4, *, top_k: int = 1, decay: bool = True, fused: bool | None = None
    ) -> None:
        super().__init__(weight)
        self.top_k = validation.validate_count("top_k", top_k)
        self.decay = decay
        self.fused = fused

    def compute(self, batch: Representations) -> Term:
        penalty = spectral_penalty(
            torch.cat(batch.features()),
            self.top_k,
            domains=batch.get_joint_domains(),
            fused=self.fused,
        )
        ramp = batch.compute_ramp(None, DEFAULT_DECAY_STEPS) if self.decay else None
        scheduled = penalty if ramp is None else penalty * (1 - ramp)
        return self.weight * scheduled, {"spectral_penalty": penalty}

    def extra_repr(self) -> str:
        return f"weight={self.weight}, top_k={self.top_k}, decay={self.decay}"
