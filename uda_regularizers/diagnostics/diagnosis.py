"""`diagnose`: label-free measurements of a model on two loaders."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import validation
from ..models.heads import Head, HeadSpec, find_heads
from ..models.unwrapping import unwrap_model
from ..tasks import Task, get_task
from . import measures
from .embedding import MIN_SAMPLE_COUNT, Embedding, LabelledCall, compute_embedding, iterate_calls
from .predictions import measure_predictions

_CONFIDENCE_WEIGHT, _DIVERGENCE_WEIGHT = 0.5, 0.05


@dataclass(frozen=True)
class Diagnosis:
    """Adaptation metrics that need no target labels. Information is in nats.

    A measure that does not apply to the task is None. For segmentation, a sample is a position.

    Args:
        task: The name of the task.
        kl_target_source: KL(target, source) of the logits.
        kl_source_target: KL(source, target) of the logits.
        domain_information: I(Z; V) of the features Z and the domain V, from 0 to log 2.
        h_divergence: 2 (1 - 2 error) of a domain discriminator on the features, from 0 to 2.
        prediction_information: I(X; predicted class) on the target, from 0 to log classes.
        neighbourhood_density: The soft neighbourhood density of the target's predictions.
        neighbour_agreement: The fraction of a target sample's 3 nearest neighbours in its class.
            For other tasks than multiclass, their macro-F1 or R².
        confidence: The mean probability of the predicted class on the target.
        source_accuracy: From 0 to 1; None if the source batches have no class labels.
        source_fit: `source_accuracy` for multiclass, R² for regression, and otherwise macro-F1.
        source_balance: `(num_classes,)`, the predicted class frequencies on the source, or for
            regression the mean outputs.
        target_balance: `(num_classes,)`, the same on the target.
        source: The source samples that were measured.
        target: The target samples that were measured.
    """

    task: str
    kl_target_source: float
    kl_source_target: float
    domain_information: float
    h_divergence: float
    prediction_information: float | None
    neighbourhood_density: float | None
    neighbour_agreement: float
    confidence: float | None
    source_accuracy: float | None
    source_fit: float | None
    source_balance: Tensor
    target_balance: Tensor
    source: Embedding = field(repr=False)
    target: Embedding = field(repr=False)

    @property
    def jeffreys(self) -> float:
        return self.kl_target_source + self.kl_source_target

    @property
    def evenness(self) -> float | None:
        """The entropy of `target_balance` over its largest value: 0 if one class is predicted."""
        if self.task not in ("multiclass", "segmentation"):
            return None
        entropy = torch.special.entr(self.target_balance).sum().item()
        return entropy / math.log(max(len(self.target_balance), 2))

    @property
    def kl_gap_indicator(self) -> float:
        """Wang and Mao's corollary 4.2 for the 0-1 loss: sqrt(min KL / 2).

        It bounds the gap between source and target error only if both domains have the same
        labels given the logits, which cannot be checked without target labels.
        """
        return math.sqrt(min(self.kl_target_source, self.kl_source_target) / 2)

    @property
    def variation_gap_indicator(self) -> float:
        """Corollary 4.3, under the same assumption: sqrt(min(KL / 2, 1 - exp(-KL))), at most 1."""
        return math.sqrt(min(self.kl_source_target / 2, -math.expm1(-self.kl_source_target)))

    @property
    def score(self) -> float:
        """A model-selection criterion for one pair of domains. Higher is better.

        It adds `neighbour_agreement`, `source_fit` and `confidence`, minus a penalty on
        `jeffreys`, which rises when self-training moves the target away from the source. It does
        not reward `evenness`, as that prefers a damaged model under a label shift.
        """
        fit_score = self.neighbour_agreement + (self.source_fit or 0.0)
        penalty = _DIVERGENCE_WEIGHT * math.log1p(self.jeffreys)
        return fit_score + _CONFIDENCE_WEIGHT * (self.confidence or 0.0) - penalty

    def numbers(self) -> dict[str, float]:
        """List the scalars, for logs.

        Returns:
            Every scalar field and property by name.
        """
        names = (
            "score",
            "evenness",
            "jeffreys",
            "kl_gap_indicator",
            "variation_gap_indicator",
            *vars(self),
        )
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if isinstance(value, float)}


def diagnose(
    model: nn.Module,
    source: Iterable[Any],
    target: Iterable[Any],
    *,
    head: HeadSpec | None = None,
    task: str | None = None,
    max_rows: int = 2048,
) -> Diagnosis:
    """Run a model in eval mode over both loaders once, and measure how the domains compare.

    Args:
        model: The model, attached or not. It and the random state are left unchanged.
        source: Batches, `(batch_size, ...)`: a tensor; a tuple of the model's required inputs, and
            then the labels; or a mapping with the names of its parameters, and "labels".
        target: Batches in the format of `source`. Their labels are never read.
        head: As for `attach`.
        task: As for `attach`. None infers it from the source's labels.
        max_rows: The number of samples of each domain that are measured, drawn uniformly.

    Returns:
        The measurements.

    Raises:
        TypeError: If a loader does not yield batches of tensors.
        ValueError: If a domain has fewer than 4 samples or non-finite logits, or if the task is
            not certain.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> diagnose(model, [torch.randn(200, 4)], [torch.randn(200, 4) + 9]).h_divergence > 1.9
    True
    """
    model = unwrap_model(model)
    heads = find_heads(model, head)
    source_calls = iterate_calls(model, source, heads[0].weight, "source")
    target_calls = iterate_calls(model, target, heads[0].weight, "target")
    known_task = None if task is None else get_task(task)
    return diagnose_calls(model, heads, source_calls, target_calls, max_rows, known_task)


def diagnose_calls(
    model: nn.Module,
    heads: Sequence[Head],
    source: Iterable[LabelledCall],
    target: Iterable[LabelledCall],
    max_rows: int,
    task: Task | None,
) -> Diagnosis:
    """Run the calls of both domains on the unwrapped `model`, and compare the results."""
    max_rows = max(validation.validate_count("max_rows", max_rows), MIN_SAMPLE_COUNT)
    source_embedding, task = compute_embedding(model, heads, source, max_rows, "source", task)
    target_embedding, _ = compute_embedding(model, heads, target, max_rows, "target", task)
    for name, embedding in (("source", source_embedding), ("target", target_embedding)):
        if not embedding.logits.isfinite().all():
            raise ValueError(f"Expected finite logits, got NaN or infinity on the {name}.")
    with torch.autocast(source_embedding.logits.device.type, enabled=False):
        return Diagnosis(
            task.name,
            *measures.estimate_kl_divergences(source_embedding.logits, target_embedding.logits),
            *measures.estimate_domain_separation(
                source_embedding.features, target_embedding.features
            ),
            source=source_embedding,
            target=target_embedding,
            **measure_predictions(source_embedding, target_embedding, task)._asdict(),
        )
