"""The recipe's source-only warm-up, which ends with the choice of how to adapt."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_compat import is_proxy_mode_active
from ...data.random_state import is_capturing_graph
from ..self_training.memory import FeatureMemory
from .label_shift import LabelShift, estimate_label_shift, measure_information

type Mode = Literal["warm_up", "full", "reweighted", "head_only", "source_only"]

# The first test is at this fraction of a run of known length.
_FIRST_TEST_FRACTION = 0.2
# Otherwise it is when the source's predictions carry this much information, within these steps.
_MIN_INFORMATION, _MIN_FIRST_STEP, _MAX_FIRST_STEP, _POLL_FACTOR = 0.6, 50, 2000, 1.25
# For the other tasks, whose rare labels and pixels stay less certain.
_MIN_OTHER_INFORMATION, _OTHER_POLL_FACTOR = 0.35, 1.1
# The tests, as multiples of the first one's step. Only the first and the last can end the warm-up.
_TEST_MULTIPLES = (1, 1.5, 2)
# The largest risk at which the first test accepts the source's prior, and that for the mean of the
# later tests.
_MAX_FIRST_RISK, _MAX_LATER_RISK = 0.42, 0.5
# Below this risk a label shift is probably mild.
_MAX_BORDERLINE_RISK = 0.65
_INCOHERENCE_WEIGHT, _CENTRING_WEIGHT, _OVERLAP_WEIGHT = 0.3, 0.7, 0.5
# Below this separation, a covariate shift is too small to explain much of the distance.
_LARGE_SEPARATION = 0.7
# A source prior further from uniform than this total variation is probably incidental, which
# makes it less likely to be the target's.
_UNIFORM_TOLERANCE = 0.1
# A class whose frequency rises by more than this may be the target's only class.
_MAX_CLASS_EXCESS = 0.35
# Below this centring gain, the target's batch statistics carry mostly its label shift.
_MIN_CENTRING_GAIN = -0.025
# One sample with this multiple of the median feature norm would dominate statistics and gradients.
_MAX_NORM_RATIO = 30.0
# Above this scale of the target's logits the model extrapolates, and its neighbours mislead.
_MAX_SCALE = 1.2
# Its predicted prior then cannot confirm a source prior that is further than this from uniform.
_MAX_NON_UNIFORMITY = 0.2
# Below this separation the domains overlap, and only their priors can differ.
_MIN_SEPARATION = 0.3
# Under a strong label shift, a smaller covariate shift does not justify adapting the encoder.
_MIN_REWEIGHTED_SEPARATION = 0.6
# Below this entropy, relative to a uniform prior, self-training erodes the rare classes.
_MIN_PRIOR_ENTROPY = 0.6


class ClassPriors(nn.Module):
    """The source's class prior, and the one that self-training balances the target toward."""

    shares: Tensor
    """`(2, num_classes)`. The name is a stored key."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.full((2, num_classes), 1 / num_classes))

    @property
    def target_prior(self) -> Tensor:
        return self.shares[1]


@dataclass
class WarmUp:
    """Host-side state. A test synchronizes with the device.

    Attributes:
        mode: "full" adapts the whole model at the source's prior. "reweighted" adapts it at a
            prior nearer to the target's. "head_only" adapts the head, with no prior.
            "source_only" does not adapt.
        end_step: The step at which the mode was chosen.
        next_poll_step: In a run of unknown length, when to measure the source's fit next.
        first_test_step: 0 until it is known.
        results: The risk of a label shift, and the `centring_gain`, of each test so far.
    """

    mode: Mode = "warm_up"
    end_step: int = 0
    next_poll_step: int = _MIN_FIRST_STEP
    first_test_step: int = 0
    results: list[tuple[float, float]] = field(default_factory=list)

    def update(
        self,
        step: int,
        total_steps: int | None,
        memory: FeatureMemory,
        peak_separation: Tensor,
        peak_norm_ratio: Tensor,
        priors: ClassPriors,
    ) -> None:
        """Run the test that is due at `step`, if any, and set `mode` and `priors` if it decides."""
        self._schedule_tests(step, total_steps, memory)
        if not 0 < self.first_test_step * _TEST_MULTIPLES[len(self.results)] <= step:
            return
        (_, source_logits), (features, logits) = map(memory.get_recent_samples, (0, 1))
        if len(logits) < 2:
            return
        shift = estimate_label_shift(source_logits, logits, features)
        source_prior = source_logits.softmax(dim=1).mean(dim=0)
        separation = peak_separation.item()
        self.results.append((_compute_risk(shift, source_prior, separation), shift.centring_gain))
        has_outliers = peak_norm_ratio.item() > _MAX_NORM_RATIO
        self.mode = self._choose_mode(source_prior, shift, separation, has_outliers)
        self.end_step = step
        # The estimate exaggerates the shift, so the prior in use is their geometric mean.
        compromise = F.normalize((source_prior * shift.target_prior).sqrt(), p=1, dim=0)
        target_prior = source_prior if self.mode == "full" else compromise
        priors.shares.copy_(torch.stack([source_prior, target_prior]))

    def end_when_fitted(
        self, step: int, total_steps: int | None, measure_fit: Callable[[], float]
    ) -> None:
        """End the warm-up of a task without a label-shift test, once the source is fitted.

        Self-training before that would keep the model from learning a rare label at all.
        """
        if total_steps is not None and not self.first_test_step:
            self.first_test_step = math.ceil(_FIRST_TEST_FRACTION * total_steps)
            self.next_poll_step = self.first_test_step
        if step >= self.next_poll_step:
            self.next_poll_step = math.ceil(_OTHER_POLL_FACTOR * step)
            if measure_fit() >= _MIN_OTHER_INFORMATION:
                self.mode, self.end_step = "full", step

    def _schedule_tests(self, step: int, total_steps: int | None, memory: FeatureMemory) -> None:
        if self.first_test_step:
            return
        if total_steps is not None:
            self.first_test_step = math.ceil(_FIRST_TEST_FRACTION * total_steps)
        elif step >= self.next_poll_step:
            information = measure_information(memory.get_recent_samples(0)[1])
            if information >= _MIN_INFORMATION or step >= _MAX_FIRST_STEP:
                self.first_test_step = step
            self.next_poll_step = math.ceil(_POLL_FACTOR * step)

    def _choose_mode(
        self, source_prior: Tensor, shift: LabelShift, separation: float, has_outliers: bool
    ) -> Mode:
        entropy = torch.special.entr(source_prior).sum().item() / math.log(len(source_prior))
        is_skewed, is_last = entropy < _MIN_PRIOR_ENTROPY, len(self.results) == len(_TEST_MULTIPLES)
        is_skewed |= (
            shift.scale > _MAX_SCALE and _measure_non_uniformity(source_prior) > _MAX_NON_UNIFORMITY
        )
        if len(self.results) > 1 and not is_last:
            return "warm_up"
        risk, centring_gain = map(
            statistics.fmean, zip(*self.results[1:] or self.results, strict=True)
        )
        max_risk = _MAX_LATER_RISK if is_last else _MAX_FIRST_RISK
        if risk < max_risk and separation >= _MIN_SEPARATION and not (is_skewed or has_outliers):
            return "full"
        if not is_last:
            return "warm_up"
        if is_skewed or has_outliers:
            return "source_only"
        has_dominant_class = _measure_class_excess(shift, source_prior) > _MAX_CLASS_EXCESS
        is_borderline = risk < _MAX_BORDERLINE_RISK and not has_dominant_class
        needs_encoder = separation >= _MIN_REWEIGHTED_SEPARATION or is_borderline
        if needs_encoder and centring_gain >= _MIN_CENTRING_GAIN:
            return "reweighted"
        return "head_only" if shift.scale <= _MAX_SCALE else "source_only"


def reject_graph_capture(device: torch.device) -> None:
    if is_capturing_graph(device) or is_proxy_mode_active():
        raise RuntimeError(
            "A CUDA graph or a trace would repeat the recipe's warm-up indefinitely. Run eager "
            "steps while uda.regularizers[0].is_warming_up, and capture after that."
        )


def _measure_class_excess(shift: LabelShift, source_prior: Tensor) -> float:
    return (shift.target_prior - source_prior).max().item()


def _measure_non_uniformity(prior: Tensor) -> float:
    return (prior - 1 / len(prior)).abs().sum().item() / 2


def _compute_risk(shift: LabelShift, source_prior: Tensor, separation: float) -> float:
    """Add up the evidence that the target's class prior is not `source_prior`."""
    return (
        shift.distance
        + _INCOHERENCE_WEIGHT * (1 - min(max(shift.coherence, 0), 1))
        + _CENTRING_WEIGHT * max(-shift.centring_gain, 0)
        + _OVERLAP_WEIGHT * max(_LARGE_SEPARATION - separation, 0)
        + max(_measure_class_excess(shift, source_prior) - _MAX_CLASS_EXCESS, 0)
        + max(_measure_non_uniformity(source_prior) - _UNIFORM_TOLERANCE, 0)
    )
