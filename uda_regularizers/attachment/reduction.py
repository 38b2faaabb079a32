"""Turn one step's activations into the matrices that the regularizers read, as the task needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import validation
from ..models.activations import Activations
from ..models.heads import Head
from ..precision import promote_to_float32
from ..tasks import Task
from .loss_gradient import compute_head_gradients
from .observer import SourcePass
from .runner import TargetPasses


class LossGradient(NamedTuple):
    """The task loss's gradient for the source's `(batch_size, positions, outputs)`, by `factor`."""

    scaled_values: Tensor
    factor: int


class ReducedPasses(NamedTuple):
    """Activations with one row for each sample, or for each drawn position.

    Attributes:
        domains: The source index of each row of `source`.
        loss_power: For regression, the square of `Representations.loss_slope`.
    """

    source: Activations
    targets: TargetPasses
    domains: Tensor | None
    loss_power: Tensor | None = None


def read_loss_gradient(
    loss: Tensor, source_pass: SourcePass, heads: Sequence[Head], task: Task | None
) -> LossGradient | None:
    """Return the gradient that `reduce_passes` needs for `task`, if it needs one."""
    if task is None or not task.keeps_positions:
        return None
    gradients, factor = compute_head_gradients(loss, source_pass, heads)
    return LossGradient(gradients[0].gradient, factor) if gradients else None


def reduce_passes(
    source: Activations,
    targets: TargetPasses,
    domains: Tensor | None,
    gradient: LossGradient | None,
    task: Task | None,
    position_count: int,
) -> ReducedPasses:
    """Pool each sample's positions, or draw `position_count` of each domain if `task` keeps them.

    A source position that the loss ignores has no gradient, and is never drawn.
    """
    views, loss_power = targets[:3], None
    if domains is not None:
        validation.validate_domain_indices(domains, len(source.logits), None)
    if task is None or not task.keeps_positions:
        pooled = [view and view.pool_positions() for view in views]
        return ReducedPasses(source.pool_positions(), _replace_views(targets, pooled), domains)
    if gradient is not None and task.activation == "identity":
        values = promote_to_float32(gradient.scaled_values) / gradient.factor
        loss_power = values.square().sum() * values.numel()
    if not source.is_dense:
        if task.name == "segmentation":
            raise ValueError(
                "Expected a model with an output for each pixel or token for task='segmentation', "
                f"got logits of shape {tuple(source.logits.shape)}. Pass another task= or head=."
            )
        return ReducedPasses(source, targets, domains, loss_power)
    if gradient is not None:
        source = source.restrict_mask(gradient.scaled_values.any(dim=2))
    indices = source.draw_positions(position_count)
    if domains is not None:
        domains = domains.to(indices[0].device)[indices[0]]
    for view in filter(None, views):
        if view.spatial_shape != targets.target.spatial_shape:
            raise ValueError(
                f"Expected augment to keep every position in place for task={task.name!r}, got "
                f"outputs of shape {view.spatial_shape} for {targets.target.spatial_shape}."
            )
    target_indices = targets.target.draw_positions(position_count)
    selected = [view and view.select_positions(target_indices) for view in views]
    targets = _replace_views(targets, selected)
    return ReducedPasses(source.select_positions(indices), targets, domains, loss_power)


def _replace_views(targets: TargetPasses, views: Sequence[Any]) -> TargetPasses:
    return targets._replace(target=views[0], augmented=views[1], teacher=views[2])
