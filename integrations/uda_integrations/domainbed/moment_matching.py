"""DomainBed's `MMD` and `CORAL` with the unlabelled target as one more domain."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from domainbed import algorithms
from torch import Tensor


def add_target_alignment(algorithm: type) -> type:
    """Return `algorithm`, or a subclass that reads `unlabeled` if it is an `AbstractMMD`."""
    if not issubclass(algorithm, algorithms.AbstractMMD):
        return algorithm
    attributes = {"__module__": algorithm.__module__}
    return type(algorithm.__name__, (algorithm, _TargetAlignment), attributes)


class _TargetAlignment(algorithms.AbstractMMD):
    def update(
        self,
        minibatches: Sequence[tuple[Tensor, Tensor]],
        unlabeled: Sequence[Tensor] | None = None,
    ) -> dict[str, float]:
        """Average the distance over all pairs of domains, source or target."""
        if not unlabeled:
            return super().update(minibatches)
        inputs, labels = zip(*minibatches, strict=True)
        features = [self.featurizer(batch) for batch in (*inputs, *unlabeled)]
        logits = map(self.classifier, features[: len(labels)])
        task_loss = torch.stack(list(map(F.cross_entropy, logits, labels))).mean()
        distances = itertools.starmap(self.mmd, itertools.combinations(features, 2))
        distance = torch.stack(list(distances)).mean()
        self.optimizer.zero_grad()
        (task_loss + self.hparams["mmd_gamma"] * distance).backward()
        self.optimizer.step()
        return {"loss": task_loss.item(), "penalty": distance.item()}
