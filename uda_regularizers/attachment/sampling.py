"""Turn validation and target batches into calls of the model like those of its training."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..data.batches import get_batch_labels, select_target_inputs
from ..data.conversion import convert_inputs
from ..data.model_call import ModelCall
from ..data.target_stream import TargetStream
from ..diagnostics.embedding import LabelledCall


def iterate_source_calls(
    template: ModelCall,
    stream: TargetStream,
    batches: Iterable[Any],
    device: torch.device,
    count: int,
) -> Iterator[LabelledCall]:
    """Yield evenly spaced batches, transformed like the target's, with about `count` samples."""
    stride = 0
    for index, batch in enumerate(batches):
        if stride and index % stride:
            continue
        inputs = select_target_inputs(template, stream.transform_batch(batch, device))
        call = template.replace_inputs(convert_inputs(template, inputs))
        if not stride:
            batch_count = operator.length_hint(batches)
            stride = max(1, batch_count * call.batch_size // count)
        yield call, get_batch_labels(batch, call.batch_size, len(inputs))


def iterate_target_calls(
    template: ModelCall, stream: TargetStream, device: torch.device, count: int
) -> Iterator[LabelledCall]:
    """Yield about `count` distinct target samples, or all if there are fewer."""
    for inputs in stream.peek_inputs(template, device):
        call = template.replace_inputs(convert_inputs(template, inputs))
        yield call, None
        if (count := count - call.batch_size) <= 0:
            return
