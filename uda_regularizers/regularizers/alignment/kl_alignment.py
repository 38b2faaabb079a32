"""KL-guided marginal alignment (Nguyen et al. 2022; Wang and Mao 2023)."""

import torch
from torch import Tensor, nn

from ... import validation
from ...functional import mixture_divergences
from ...latent import Gaussian
from ...models.heads import get_in_features, get_out_features
from ...precision import disable_autocast
from ...representations import Representations
from ..base import NEGLIGIBLE_WEIGHT, ModelInfo, Regularizer, Term
from ..registry import register_regularizer


@register_regularizer("kl")
class KLAlignment(Regularizer):
    """Minimizes the KL divergences between the Gaussian mixtures of the two batches.

    With `attach` it uses the model's `GaussianLatent`. If there is none, the logits are the mean,
    this module learns their scale, and training-mode logits are samples; the task must then be
    multiclass or binary. Without `attach` it reads `source_latent` and `target_latent`,
    `(batch_size, latent_size)`, and takes the number of classes from `source_logits` if given.

    Args:
        weight: The factor of KL(target, source).
        source_weight: The factor of KL(source, target). None means `weight`.
        estimator: "plain" is the papers'. It moves each sample whose class the other batch lacks
            toward a wrong class. "skewed" substitutes a domain's own mixture for the other's with
            the probability that a class is absent, so it equals "plain" on large batches.
        fused: Overrides the choice between the Triton kernels and the unfused path.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        weight: float = 0.1,
        *,
        source_weight: float | None = None,
        estimator: str = "skewed",
        fused: bool | None = None,
    ) -> None:
        super().__init__(weight)
        self.source_weight = validation.validate_non_negative(
            "source_weight", weight if source_weight is None else source_weight
        )
        self.estimator = validation.validate_choice("estimator", estimator, ("skewed", "plain"))
        self.fused = fused
        self.scales = nn.ModuleList()

    @property
    def is_active(self) -> bool:
        return self.weight > 0 or self.source_weight > 0

    @property
    def is_negligible(self) -> bool:
        return max(self.weight, self.source_weight) < NEGLIGIBLE_WEIGHT

    def build(self, model: ModelInfo) -> None:
        # Noise on other outputs would change what they mean.
        self.tasks = Regularizer.tasks if model.has_latent else ("multiclass", "binary")
        heads = [] if model.has_latent else model.heads
        self.scales = nn.ModuleList(
            nn.Linear(get_in_features(head), get_out_features(head)) for head in heads
        )
        # Every sample starts at softplus(0) = 0.69 logits, whatever the magnitude of its features.
        for parameter in self.scales.parameters():
            nn.init.zeros_(parameter)

    def draw_latent(self, head_index: int, features: Tensor, logits: Tensor) -> Gaussian | None:
        if not self.scales:
            return None
        with disable_autocast(features):
            scale = self.scales[head_index]
            return Gaussian.draw(logits, scale(features.to(next(scale.parameters()).dtype)))

    def compute(self, batch: Representations) -> Term:
        source, target = batch.source_latent, batch.target_latent
        if not (isinstance(source, Gaussian) and isinstance(target, Gaussian)):
            raise ValueError(
                "Expected Representations.source_latent and target_latent, got "
                f"{validation.describe_value(source)} and {validation.describe_value(target)}. KL "
                "alignment needs the task loss to use the sample: call GaussianLatent().draw(x), "
                "give its .sample to the classifier, and pass the Gaussian here."
            )
        if source.mean.shape[1:] != target.mean.shape[1:]:
            raise ValueError(
                "Expected source and target latents of one size, got shapes "
                f"{tuple(source.mean.shape)} and {tuple(target.mean.shape)}."
            )
        sizes = source.mean.shape[0], target.mean.shape[0]
        mean, std, sample = (
            torch.cat(pair).flatten(1) for pair in zip(source, target, strict=True)
        )
        target_kl, source_kl = mixture_divergences(
            sample, mean, std, sizes[0], skew=self._compute_skew(batch, *sizes), fused=self.fused
        ).unbind()
        loss = torch.add(self.weight * target_kl, source_kl, alpha=self.source_weight)
        return loss, {"kl_target_source": target_kl, "kl_source_target": source_kl}

    def _compute_skew(
        self, batch: Representations, source_size: int, target_size: int
    ) -> tuple[float, float]:
        """Return the probability that the source batch, and the target batch, lacks a class."""
        if self.estimator == "plain" or batch.source_logits is None:
            return 0.0, 0.0
        miss_probability = 1 - 1 / batch.get_matrix("source_logits").shape[1]
        return miss_probability**source_size, miss_probability**target_size

    def extra_repr(self) -> str:
        weights = f"weight={self.weight}, source_weight={self.source_weight}"
        return f"{weights}, estimator={self.estimator}"
