"""The default recipe for exclusive classes."""

import copy
import dataclasses
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_compat import tree_map_only
from ...functional import class_confusion
from ...latent import Gaussian
from ...precision import disable_autocast
from ...representations import Representations
from ..alignment.kl_alignment import KLAlignment
from ..alignment.spread_matching import SpreadMatching
from ..base import ModelInfo, Regularizer, Term
from ..self_training.memory import compute_relative_norms
from ..self_training.view_consistency import ViewConsistency
from .warm_up import ClassPriors, WarmUp, reject_graph_capture

_SEPARATION_MOMENTUM = 0.05
_ALIGNMENT_WEIGHT = 0.2
_SELF_TRAINING_MODES = ("full", "reweighted", "head_only")
# The self-training weights ramp up over this fraction of the warm-up's length.
_RAMP_FRACTION = 0.25
_DESCRIPTIONS = {
    "warm_up": "Warm-up: the model trains on the source alone until the label-shift test.",
    "full": "The target seems to have the source's class prior, so the whole model adapts.",
    "reweighted": "The class prior may differ, so the whole model adapts at an estimated prior.",
    "head_only": "The target's batch statistics are unsafe or unneeded, so only the head adapts.",
    "source_only": "The source has a rare class, or the target is out of range, so nothing adapts.",
}


class MulticlassRecipe(Regularizer):
    """A source-only warm-up, a label-shift test, and then what is safe to adapt.

    If the target seems to have the source's class prior, KL alignment, view consistency and class
    confusion train the whole model, with the target's batch statistics. Otherwise view
    consistency alone trains the model at an estimated prior, or only its head, or nothing does.
    """

    separation: Tensor
    peak_separation: Tensor
    peak_norm_ratio: Tensor

    def __init__(self, weight: float, num_features: int | None, num_classes: int | None) -> None:
        super().__init__(weight)
        self.alignment = KLAlignment(_ALIGNMENT_WEIGHT)
        self.agreement = ViewConsistency(1.0, num_features=num_features, num_classes=num_classes)
        self.spread = SpreadMatching(0.0)
        self.classes = None if num_classes is None else ClassPriors(num_classes)
        self.register_buffer("separation", torch.zeros(()))
        self.register_buffer("peak_separation", torch.zeros(()))
        self.register_buffer("peak_norm_ratio", torch.zeros(()))
        self._set_warm_up(WarmUp())

    @property
    def is_warming_up(self) -> bool:
        return self.is_active and self.warm_up.mode == "warm_up"

    def build(self, model: ModelInfo) -> None:
        self.alignment.build(model)
        self.agreement.build(model)
        self.spread = SpreadMatching(1.0 if model.shares_batch_statistics else 0.0)
        self.classes = ClassPriors(model.num_classes)
        self.separation.zero_()
        self.peak_separation.zero_()
        self.peak_norm_ratio.zero_()
        self._set_warm_up(WarmUp())

    def compute(self, batch: Representations) -> Term:
        if self.classes is None or self.agreement.memory is None:
            raise ValueError(
                "Expected num_features and num_classes, got None. Without attach, write "
                "Recommended(weight, num_features=..., num_classes=...)."
            )
        neighbours, predictions = self.agreement.query_memory(batch)
        mode = "full" if batch.step is None else self.warm_up.mode
        strength = self._compute_strength(batch, predictions)
        metrics = {"class_aware_strength": strength, "domain_separation": neighbours.separation}
        terms = []
        if mode in _SELF_TRAINING_MODES:
            prior = None if mode == "head_only" else self.classes.target_prior
            loss, label_mass = self.agreement.compute_loss(batch, neighbours, predictions, prior)
            metrics["consistency"] = loss
            if mode == "full":
                # An unfamiliar sample may be of an unknown class, and is hardly sharpened.
                logits = batch.get_class_scores("target_logits")
                logits = logits.detach().lerp(logits, label_mass.square().to(logits.dtype))
                metrics["class_confusion"] = class_confusion(logits, class_prior=prior)
                loss = loss + metrics["class_confusion"]
            terms.append(strength * loss)
        if mode == "full" or mode not in _SELF_TRAINING_MODES:
            # Until it applies, the term trains only its scales.
            terms.append(self._compute_alignment(batch if mode == "full" else _detach_all(batch)))
            metrics |= self.alignment.metrics
        if self.spread.is_active:
            terms.append(self.spread(batch))
            metrics |= self.spread.metrics
        if mode == "warm_up":
            self._advance_warm_up(batch, neighbours.separation)
        return self.weight * sum(terms[1:], terms[0]), metrics

    def describe(self) -> str:
        lines = [_DESCRIPTIONS[self.warm_up.mode]]
        if self.warm_up.results and self.classes is not None:
            low, high = (bound.item() for bound in self.classes.target_prior.aminmax())
            lines.append(
                f"At step {self.warm_up.end_step} the risk of a label shift was "
                f"{self.warm_up.results[-1][0]:.2f}, and the domains' separation had peaked at "
                f"{self.peak_separation.item():.2f}. The target's prior is taken to be "
                f"{low:.1%} to {high:.1%}."
            )
        if self.spread.is_active:
            lines.append(f"Spread matching, for batch norm, at weight {self.weight:.3g}.")
        return "\n".join(lines)

    def get_extra_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.warm_up)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._set_warm_up(WarmUp(**copy.deepcopy(state)))

    def migrate_state(self, state: dict[str, Any], prefix: str) -> None:
        """Add the entries that format versions 1 and 2 lack to `state`."""
        # Version 1 had no warm-up, so a run of it continues to adapt the whole model.
        warm_up = state.get(f"{prefix}_extra_state", dataclasses.asdict(WarmUp("full")))
        if f"{prefix}peak_norm_ratio" not in state:
            state[f"{prefix}peak_norm_ratio"] = torch.zeros(())
            # Version 2 stored each test's distance, which stands for its risk, and its coherence.
            warm_up = warm_up | {"results": [(result[0], 0.0) for result in warm_up["results"]]}
        state[f"{prefix}_extra_state"] = warm_up

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.migrate_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _set_warm_up(self, warm_up: WarmUp) -> None:
        self.warm_up = warm_up
        self.needs_augmented_view = warm_up.mode in _SELF_TRAINING_MODES
        self.detaches_features = warm_up.mode not in ("full", "reweighted")
        self.needs_source_statistics = self.detaches_features

    @torch.no_grad()
    def _advance_warm_up(self, batch: Representations, separation: Tensor) -> None:
        reject_graph_capture(separation.device)
        assert self.agreement.memory is not None
        assert self.classes is not None
        separation = separation.to(self.separation.dtype)
        is_finite = separation.isfinite()
        self.separation.lerp_(separation.where(is_finite, self.separation), _SEPARATION_MOMENTUM)
        self.peak_separation.clamp_(min=self.separation)
        step, memory = batch.get_host_step(), self.agreement.memory
        with disable_autocast(separation):
            norm_ratio = compute_relative_norms(torch.cat(batch.features())).amax()
            self.peak_norm_ratio.clamp_(min=norm_ratio.where(is_finite, 0).to(separation.dtype))
            peaks = self.peak_separation, self.peak_norm_ratio
            self.warm_up.update(step, batch.total_steps, memory, *peaks, self.classes)
        self._set_warm_up(self.warm_up)

    def _compute_strength(self, batch: Representations, like: Tensor) -> Tensor:
        if batch.step is None:
            return like.new_ones(())
        if not self.needs_augmented_view:
            return like.new_zeros(())
        elapsed = (
            torch.as_tensor(batch.step, dtype=like.dtype, device=like.device)
            - self.warm_up.end_step
        )
        return (elapsed / max(_RAMP_FRACTION * self.warm_up.end_step, 1)).clamp(0, 1)

    def _compute_alignment(self, batch: Representations) -> Tensor:
        if not self.alignment.scales:
            return self.alignment(batch)
        batch, noise_loss = self._draw_latents(batch)
        return self.alignment(batch) + noise_loss

    def _draw_latents(self, batch: Representations) -> tuple[Representations, Tensor]:
        """Return `batch` with Gaussians around its logits, and the loss that bounds their scale.

        `KLAlignment` passes the sample to the task loss, which keeps the scale from growing. For
        any labels, that raises cross-entropy by KL(softmax(mean), softmax(sample)) in expectation.
        Adding this divergence here has the same effect, and leaves the model's outputs unchanged.
        """
        source_logits = batch.get_matrix("source_logits")
        logits = torch.cat([source_logits, batch.get_matrix("target_logits")])
        feature_counts = [cast(nn.Linear, scale).in_features for scale in self.alignment.scales]
        chunks = torch.cat(batch.features()).split_with_sizes(feature_counts, dim=1)
        latents = [self.alignment.draw_latent(*head, logits) for head in enumerate(chunks)]
        # Each field is (batch_size, heads, num_classes).
        fields = [torch.stack(tensors, dim=1) for tensors in zip(*latents, strict=True)]
        sizes = [len(source_logits), len(logits) - len(source_logits)]
        source, target = map(Gaussian, *(tensor.split_with_sizes(sizes) for tensor in fields))
        noisy, clean = (
            tensor.flatten(0, 1).log_softmax(dim=1) for tensor in (source.sample, source.mean)
        )
        noise_loss = F.kl_div(noisy, clean, reduction="batchmean", log_target=True)
        return dataclasses.replace(batch, source_latent=source, target_latent=target), noise_loss


def _detach_all(batch: Representations) -> Representations:
    return dataclasses.replace(batch, **tree_map_only(Tensor, Tensor.detach, vars(batch)))
