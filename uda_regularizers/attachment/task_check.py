"""Validate the detected head and infer the task from the first step's loss graph."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..models.heads import Head, get_out_features
from ..second_order import graph
from ..tasks import TASKS, OutputGradient, Task
from ..tasks.inference import infer_segmentation_task, infer_task, is_regression_loss
from ..tasks.task import REGRESSION
from .loss_gradient import compute_head_gradients
from .observer import SourcePass

# Per sample. A saturated softmax has a smaller gradient, which is mostly rounding error.
_MIN_INFORMATIVE_GRADIENT = 1e-5
_EMBEDDING_HINT = (
    "If the model ends in an embedding, attach a module that includes the classifier, such as "
    "nn.Sequential(model, classifier), and name the classifier with head=."
)


class UnknownTaskError(ValueError):
    """The task loss does not determine the task."""


def reject_external_classifier(
    loss: Tensor, source_pass: SourcePass, model: nn.Module, heads: Sequence[Head]
) -> None:
    """Raise if, after the heads, `loss` uses a matrix outside `model` of matching input size."""
    output_count, model_parameters = get_out_features(heads[0]), set(model.parameters())
    for leaf in graph.get_leaf_tensors(_collect_loss_nodes(loss, [source_pass])):
        is_external = isinstance(leaf, nn.Parameter) and leaf not in model_parameters
        if is_external and leaf.shape[1:] == (output_count,):
            raise ValueError(
                f"The detected head, {heads[0]}, is not the classifier: the loss also uses a "
                f"weight of shape {tuple(leaf.shape)} outside the model. {_EMBEDDING_HINT}"
            )


def probe_task(
    loss: Tensor, passes: Sequence[SourcePass], heads: Sequence[Head], is_segmentation: bool
) -> Task | None:
    """Infer the task from the gradient of `loss`. This synchronizes with the device.

    With `is_segmentation`, only the kind of that task is inferred.

    Returns:
        The task, or None if this batch is uninformative: its loss is not finite, or saturated.

    Raises:
        UnknownTaskError: If the gradient fits no task that can be inferred.
    """
    if not loss.isfinite():
        return None
    candidates = []
    for source_pass in passes:
        head_gradients, factor = compute_head_gradients(loss, source_pass, heads)
        batch_size = len(source_pass.activations.logits)
        candidates += [
            OutputGradient(output[:batch_size].float(), gradient[:batch_size].float() / factor)
            for output, gradient in (*source_pass.output_gradients, *head_gradients)
        ]
    magnitudes = [gradient.abs().sum() for _, gradient in candidates]
    is_saturated = bool(magnitudes) and max(magnitudes) < _MIN_INFORMATIVE_GRADIENT
    if candidates and is_segmentation:
        return None if is_saturated else infer_segmentation_task(candidates[0])
    names = {type(node).__name__ for node in _collect_loss_nodes(loss, passes)}
    if candidates and is_regression_loss(candidates[0], names):
        return REGRESSION
    if (task := infer_task(candidates)) or is_saturated:
        return task
    raise UnknownTaskError(
        f"Cannot infer the task from the way the loss treats the outputs of {heads[0]}. "
        f"Pass task=, one of {list(TASKS)}. {_EMBEDDING_HINT}"
    )


def _collect_loss_nodes(loss: Tensor, passes: Sequence[SourcePass]) -> list[Any]:
    """Return the autograd nodes of `loss` that do not precede the heads' outputs."""
    head_nodes = {output.grad_fn for item in passes for output in item.head_outputs.values()}
    return graph.collect_nodes([loss.grad_fn], set(graph.collect_nodes(head_nodes)))
