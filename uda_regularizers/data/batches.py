"""Select a model call's inputs from a loader's batch, without reading its labels."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..validation import describe_value
from .conversion import validate_like
from .model_call import InputPath, Inputs, ModelCall, is_label_name

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


def select_target_inputs(source: ModelCall, batch: object) -> Inputs:
    """Return the tensors of the target `batch` that replace the inputs of `source`.

    An input that is not batched, and that `batch` lacks, is a constant and is not replaced.

    Raises:
        TypeError: If `source` has no tensor input, or an input in `batch` has the wrong type.
        ValueError: If `batch` lacks a batched input, is empty, or has inconsistent lengths.
    """
    if not source.inputs:
        arguments = [describe_value(value) for value in (*source.args, *source.kwargs.values())]
        raise TypeError(
            f"Expected the model to take a batch of input tensors, got {arguments}. For other "
            "models, call the regularizers on Representations."
        )
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping):
        batch = batch[0]
    select = _select_by_key if isinstance(batch, Mapping) else _select_by_position
    selected = select(source, batch)
    inputs: Inputs = {}
    lengths = []
    for path, source_tensor in source.inputs.items():
        value = selected.get(path)
        if source_tensor.shape[0] == source.batch_size:
            if value is None:
                keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
                raise ValueError(
                    f"Expected the target batch to have the model's {source.format_path(path)}, "
                    f"got {describe_value(batch)}{keys}. Yield a mapping with the arguments' "
                    "names, or a tuple that starts with the positional inputs."
                )
            inputs[path] = validate_like(value, source_tensor, source.format_path(path))
            lengths.append(len(value))
        elif _is_compatible_tensor(value, source_tensor):
            inputs[path] = validate_like(value, source_tensor, source.format_path(path))
    if len(set(lengths)) > 1:
        raise ValueError(f"Expected target inputs of one batch size, got the sizes {lengths}.")
    return inputs


def create_call(model: nn.Module, batch: object) -> ModelCall:
    """Return the call of `model` on a loader's `batch`, when no training call is available.

    A mapping supplies the parameters that it names, and a tuple those that have no default.
    """
    parameters = inspect.signature(model.forward).parameters
    items = batch if isinstance(batch, tuple | list) and batch else [batch]
    if isinstance(items[0], Mapping):
        names = [name for name in items[0] if not is_label_name(name)]
        accepts_any = any(value.kind == value.VAR_KEYWORD for value in parameters.values())
        kwargs = {
            name: items[0][name]
            for name in names
            if name in parameters or (accepts_any and isinstance(items[0][name], Tensor))
        }
        if kwargs:
            return ModelCall((), kwargs, parameters)
        items = [items[0].get("pixel_values", items[0])]
    required_count = sum(
        value.default is value.empty and value.kind <= value.POSITIONAL_OR_KEYWORD
        for name, value in parameters.items()
        if not is_label_name(name)
    )
    args = tuple(items[index] for index in range(min(max(required_count, 1), len(items))))
    if not all(isinstance(value, Tensor) for value in args):
        raise TypeError(
            "Expected a batch to be a tensor, a tuple or list that starts with the model's inputs, "
            f"or a mapping with the names {list(parameters)}, got {describe_value(batch)}."
        )
    return ModelCall(args, {}, parameters)


def get_batch_labels(batch: object, batch_size: int, input_count: int = 1) -> Tensor | None:
    """Return the labels of a source batch: its "labels", or the item after its inputs."""
    labels = None
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping):
        input_count = 1
    if isinstance(batch, Mapping):
        labels = next((batch[name] for name in _LABEL_KEYS if name in batch), None)
    elif isinstance(batch, tuple | list) and len(batch) > input_count:
        labels = batch[input_count]
    return labels if isinstance(labels, Tensor) and labels.shape[:1] == (batch_size,) else None


def _select_by_position(source: ModelCall, batch: object) -> dict[InputPath, Any]:
    paths = [path for path in source.tensors if isinstance(path[0], int)]
    while paths and paths[-1] not in source.inputs:
        paths.pop()
    return dict(zip(paths or list(source.inputs)[:1], _iterate_leaves(batch), strict=False))


def _iterate_leaves(batch: object) -> Iterator[Any]:
    """Yield lazily, so that the items after the inputs are never accessed."""
    if isinstance(batch, tuple | list):
        for index in range(len(batch)):
            yield from _iterate_leaves(batch[index])
    else:
        yield batch


def _select_by_key(source: ModelCall, batch: Any) -> dict[InputPath, Any]:
    selected = {path: _get_nested_value(batch, source.get_keys(path)) for path in source.inputs}
    (path, source_tensor), *other_inputs = source.inputs.items()
    # `model(batch["image"])` does not reveal the key to the hook.
    if selected[path] is None and all(len(other) != source.batch_size for _, other in other_inputs):
        keys = ["pixel_values"] if "pixel_values" in batch else batch
        values = [batch[key] for key in keys if not is_label_name(key)]
        matches = [value for value in values if _is_compatible_tensor(value, source_tensor)]
        matches = matches or values
        selected[path] = matches[0] if len(matches) == 1 else None
    return selected


def _get_nested_value(batch: Mapping[Any, Any], keys: InputPath) -> Any:
    """Return the value under the longest suffix of `keys` that `batch` has, or None."""
    for start, first_key in enumerate(keys):
        value = batch.get(first_key)
        for key in keys[start + 1 :]:
            if isinstance(value, tuple | list):
                value = dict(enumerate(value))
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None


def _is_compatible_tensor(value: object, tensor: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and value.ndim == tensor.ndim
        and value.is_floating_point() == tensor.is_floating_point()
    )
