"""Collect a model's features and logits over a loader, and leave the model unchanged."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.batches import create_call, get_batch_labels
from ..data.conversion import convert_dtype
from ..data.model_call import ModelCall
from ..data.padding import find_valid_mask
from ..data.random_state import preserve_random_state
from ..models.activations import Activations
from ..models.capture import FeatureCapture
from ..models.heads import Head
from ..precision import promote_to_float32
from ..tasks import Task
from ..validation import describe_value
from .labels import arrange_labels, find_labelled_positions, infer_task

MIN_SAMPLE_COUNT = 4

type LabelledCall = tuple[ModelCall, Tensor | None]
"""A call of the model, and its labels if they may be read."""


class Embedding(NamedTuple):
    """One domain's samples. `labels` is None for the target, and for an unlabelled source."""

    features: Tensor
    logits: Tensor
    labels: Tensor | None


def iterate_calls(
    model: nn.Module, batches: Iterable[Any], weight: Tensor, domain: str
) -> Iterator[LabelledCall]:
    """Yield the calls of `model`, on the device and in the floating-point dtype of `weight`."""
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        raise TypeError(
            f"Expected {domain} to be an iterable of batches, got {describe_value(batches)}."
        )

    def convert_tensor(_: object, tensor: Tensor) -> Tensor:
        tensor = tensor.to(weight.device)
        return convert_dtype(tensor, weight.dtype) if tensor.is_floating_point() else tensor

    for batch in batches:
        call = create_call(model, batch).map_tensors(convert_tensor)
        input_count = max(len(call.args), 1)
        is_source = domain == "source"
        yield call, get_batch_labels(batch, call.batch_size, input_count) if is_source else None


@torch.no_grad()
def compute_embedding(
    model: nn.Module,
    heads: Sequence[Head],
    calls: Iterable[LabelledCall],
    max_count: int,
    domain: str,
    task: Task | None,
) -> tuple[Embedding, Task]:
    """Return at most `max_count` samples, drawn uniformly, because loaders are often sorted.

    The source's first batch settles the task, which is also returned.
    """
    weight, generator = heads[0].weight, torch.Generator().manual_seed(0)
    reservoir: list[Tensor] = []
    with (
        FeatureCapture(model, heads) as capture,
        contextlib.ExitStack() as stack,
        # A loader draws a seed, which would change the random numbers of the surrounding training.
        preserve_random_state(weight.device),
    ):
        # A model may override train(), so its own eval() runs, and the modes are restored after.
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for call, labels in calls:
            forward = functools.partial(call.run, model)
            activations = capture.run(forward, valid_mask=find_valid_mask(call))[1]
            if task is None or (domain == "source" and not reservoir):
                task = infer_task(activations, labels, task)
            features, logits, labels = _select_rows(activations, labels, task, max_count)
            sort_keys = torch.rand(len(logits), generator=generator).to(weight.device)
            columns = [sort_keys, promote_to_float32(features), promote_to_float32(logits)]
            if labels is not None:
                columns.append(labels)
            reservoir = [
                torch.cat(pair) for pair in zip(reservoir, columns, strict=False)
            ] or columns
            if len(reservoir[0]) > 2 * max_count:
                reservoir = _select_by_sort_key(reservoir, max_count)
    sample_count = len(reservoir[0]) if reservoir else 0
    if task is None or sample_count < MIN_SAMPLE_COUNT:
        raise ValueError(
            f"Expected at least {MIN_SAMPLE_COUNT} {domain} samples, got {sample_count}."
        )
    _, features, logits, *label_column = _select_by_sort_key(reservoir, max_count)
    return Embedding(features, logits, label_column[0] if label_column else None), task


def _select_rows(
    activations: Activations, labels: Tensor | None, task: Task, max_count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a row for each sample, or for up to `max_count` labelled positions of the batch."""
    if not task.keeps_positions:
        activations = activations.pool_positions()
    if labels is not None:
        labels = arrange_labels(labels.to(activations.logits.device), activations, task)
    if activations.is_dense:
        if labels is not None:
            output_count = activations.logits.shape[2]
            is_labelled = find_labelled_positions(labels, output_count, task)
            activations = activations.restrict_mask(is_labelled)
        mask = activations.mask
        count = max_count if mask is None else min(max_count, int(mask.sum()))
        generator = torch.Generator(activations.logits.device).manual_seed(0)
        indices = activations.draw_positions(count, generator)
        activations = activations.select_positions(indices)
        labels = None if labels is None else labels[indices]
    return activations.features, activations.logits, labels


def _select_by_sort_key(columns: list[Tensor], count: int) -> list[Tensor]:
    indices = columns[0].argsort()[:count]
    return [column[indices] for column in columns]
