"""Pseudo-labels whose rates stay between the source's and those first predicted on the target."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...representations import Representations
from ...tasks import Task
from ..self_training.memory import FeatureMemory
from .label_shift import measure_information

_TEMPERATURE = 0.5
_RATE_MOMENTUM, _BIAS_STEP = 0.05, 0.1
# In logits. Only a bias below the first value moves a rate toward the source's.
_FREE_BIAS, _MAX_BIAS = 1.0, 6.0
_MIN_PROBABILITY = 1e-6


class LabelRates(nn.Module):
    """Controls a bias on each label's logit, so that self-training can neither erase nor spread it.

    A small bias corrects the threshold toward the source's rate. A larger one would force that
    rate on a target with a label shift, so it only keeps the rate from drifting further away.

    Attributes:
        source_rate: `(num_classes,)`, a running mean of the source's predictions.
        initial_rate: That of the target's, at the end of the warm-up.
        bias: What is added to the logits of the pseudo-labels.
    """

    source_rate: Tensor
    initial_rate: Tensor
    bias: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("source_rate", "initial_rate", "bias"):
            self.register_buffer(name, torch.zeros(num_classes))

    @torch.no_grad()
    def update(self, source: Tensor, target: Tensor, task: Task, is_warming_up: bool) -> None:
        """Average in a batch of logits of each domain."""
        pairs = [(self.source_rate, source), (self.initial_rate, target)]
        for rate, logits in pairs if is_warming_up else pairs[:1]:
            mean = task.activate(logits).mean(dim=0).to(rate.dtype)
            updated = rate.lerp(mean, _RATE_MOMENTUM).where(rate.any(), mean)
            rate.copy_(updated.where(mean.isfinite(), rate))

    def measure_shift(self) -> float:
        """Return the largest difference of the domains' rates. This synchronizes."""
        return (self.initial_rate - self.source_rate).abs().max().item()

    def compute_loss(self, logits: Tensor, label_logits: Tensor, task: Task) -> Tensor:
        """Return the cross-entropy of `logits` against the biased, sharpened `label_logits`."""
        labels = task.activate((label_logits + self.bias) / _TEMPERATURE).to(logits.dtype)
        source, initial = self.source_rate, self.initial_rate
        goal = source.minimum(initial).where(self.bias > _FREE_BIAS, source)
        goal = source.maximum(initial).where(self.bias < -_FREE_BIAS, goal)
        error = (goal - labels.mean(dim=0)) / (goal * (1 - goal)).clamp_min(1 / len(labels))
        self.bias.add_(error.nan_to_num(), alpha=_BIAS_STEP).clamp_(-_MAX_BIAS, _MAX_BIAS)
        if task.activation == "softmax":
            return F.cross_entropy(logits, labels)
        return F.binary_cross_entropy_with_logits(logits, labels)


@torch.no_grad()
def vote_with_neighbours(batch: Representations, memory: FeatureMemory, count: int) -> Tensor:
    """Return the mean logits of each target sample and its `count` neighbours in `memory`."""
    source, target = batch.get_matrix("source_logits"), batch.get_matrix("target_logits")
    features, predictions = torch.cat(batch.features()), torch.cat([source, target]).sigmoid()
    votes = memory.query_and_update(features, predictions, len(source), count).predictions
    is_filled = votes.any(dim=2, keepdim=True)
    total = (votes.logit(_MIN_PROBABILITY) * is_filled).sum(dim=1)
    return (total + target) / (is_filled.sum(dim=1) + 1)


def measure_source_information(logits: Tensor, task: Task) -> float:
    """Return the fraction of the labels' entropy that `logits` remove. It is 1 for regression."""
    if task.activation != "sigmoid":
        return measure_information(logits.detach()) if task.activation == "softmax" else 1.0
    probabilities = logits.detach().sigmoid()
    entropy, marginal_entropy = (
        torch.special.entr(torch.stack([values, 1 - values])).mean()
        for values in (probabilities, probabilities.mean(dim=0))
    )
    return 1 - (entropy / marginal_entropy.clamp_min(_MIN_PROBABILITY)).item()
