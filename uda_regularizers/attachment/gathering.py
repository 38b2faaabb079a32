"""Build the `Representations` of the global batch from this rank's passes."""

from collections.abc import Sequence
from typing import Any

import torch

from ..models.activations import Activations
from ..precision import promote_to_float32
from ..representations import Representations
from .distributed import DataParallelGroup
from .reduction import ReducedPasses


def build_representations(
    reduced: ReducedPasses,
    group: DataParallelGroup | None = None,
    batch_sizes: Sequence[list[int]] = (),
    **schedule: Any,
) -> Representations:
    """Return the regularizers' input.

    Args:
        reduced: This rank's activations.
        group: The ranks to gather from.
        batch_sizes: With `group`, every rank's source size, and every rank's target size.
        **schedule: `step` and `total_steps`.
    """
    source, passes, domains, loss_power = reduced
    views = {"target": passes.target, "augmented": passes.augmented, "teacher": passes.teacher}
    targets = {name: view for name, view in views.items() if view is not None}
    if group is not None:
        (source,) = _gather_activations([source], group, batch_sizes[0])
        gathered = _gather_activations(list(targets.values()), group, batch_sizes[1])
        targets = dict(zip(targets, gathered, strict=True))
        if domains is not None:
            domains = group.gather(domains.to(source.logits.device, torch.long), batch_sizes[0])
        if loss_power is not None:
            weight = batch_sizes[0][group.rank] * group.size / sum(batch_sizes[0])
            (loss_power,) = group.average([weight * loss_power])
    fields: dict[str, Any] = {}
    for name, (features, logits, *_) in {"source": source, **targets}.items():
        if name == "teacher":
            features, logits = features.detach(), logits.detach()
        fields |= {f"{name}_features": features, f"{name}_logits": logits}
    return Representations(
        source_latent=source.latent,
        target_latent=targets["target"].latent,
        domains=domains,
        loss_slope=None if loss_power is None else loss_power.sqrt(),
        **fields,
        **schedule,
    )


def _gather_activations(
    views: Sequence[Activations], group: DataParallelGroup, batch_sizes: list[int]
) -> list[Activations]:
    """Gather all tensors of `views` in one message."""
    tensors = [promote_to_float32(tensor) for view in views for tensor in view.tensors]
    packed = group.gather(torch.cat(tensors, dim=1), batch_sizes)
    columns = iter(packed.split_with_sizes([tensor.shape[1] for tensor in tensors], dim=1))
    return [Activations.from_tensors([next(columns) for _ in view.tensors]) for view in views]
