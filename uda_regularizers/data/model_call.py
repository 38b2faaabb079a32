"""The arguments of one call of the model, as a tree of input tensors."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..validation import describe_value

type InputPath = tuple[Any, ...]
"""An argument's position or keyword, followed by the keys and indices inside that argument."""

type Inputs = dict[InputPath, Tensor]

# These usually name labels, but also a second input, as in a siamese `forward(x, y)`.
_AMBIGUOUS_LABEL_NAMES = ("y", "target", "targets")


def is_label_name(name: object) -> bool:
    """Return whether a parameter or key called `name` holds labels."""
    return isinstance(name, str) and (
        "label" in name.lower() or name.endswith("_positions") or name in _AMBIGUOUS_LABEL_NAMES
    )


@dataclasses.dataclass
class ModelCall:
    """The arguments of one call.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        parameters: The parameters of the model's `forward`, which name the positional arguments.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: Mapping[str, inspect.Parameter] = dataclasses.field(default_factory=dict)

    def run(self, model: Callable[..., Any]) -> Any:
        """Call `model` with these arguments."""
        return model(*self.args, **self.kwargs)

    @functools.cached_property
    def tensors(self) -> Inputs:
        """Every tensor argument that has a dimension, labels included, in call order."""
        tensors: Inputs = {}
        self.map_tensors(tensors.setdefault)
        return tensors

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The tensors that are not labels. The first one defines the batch size."""
        first_path = next(iter(self.tensors), None)
        return {
            path: tensor
            for path, tensor in self.tensors.items()
            if not is_label_name(name := self.get_keys(path)[-1])
            or (path == first_path and name in _AMBIGUOUS_LABEL_NAMES)
        }

    @property
    def batch_size(self) -> int:
        """The length of the first input, or 0 if there is none."""
        return next((tensor.shape[0] for tensor in self.inputs.values()), 0)

    def get_keys(self, path: InputPath) -> InputPath:
        """Return `path` with a position replaced by its parameter's name, if it has one."""
        if isinstance(path[0], int) and path[0] < len(self.parameters):
            parameter = list(self.parameters.values())[path[0]]
            if parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
                return parameter.name, *path[1:]
        return path

    def format_path(self, path: InputPath) -> str:
        """Return the argument's name for an error message."""
        return f"argument {'.'.join(map(str, self.get_keys(path)))!r}"

    def replace_inputs(self, inputs: Inputs) -> "ModelCall":
        """Return this call on other `inputs`, with its labels set to None, or zero if required."""
        batch_size = next(iter(inputs.values())).shape[0]

        def replace_tensor(path: InputPath, tensor: Tensor) -> Tensor | None:
            if path in self.inputs:
                return inputs.get(path, tensor)
            self._reject_ambiguous_labels(path, tensor)
            parameter = self.parameters.get(self.get_keys(path)[0])
            if len(path) == 1 and (parameter is None or parameter.default is None):
                return None
            return tensor.new_zeros(batch_size, *tensor.shape[1:])

        return self.map_tensors(replace_tensor)

    def detach_tensors(self) -> "ModelCall":
        """Return this call without references to an autograd graph."""
        return self.map_tensors(lambda _, tensor: tensor.detach())

    def _reject_ambiguous_labels(self, path: InputPath, tensor: Tensor) -> None:
        first_input = next(iter(self.inputs.values()))
        is_like_input = (tensor.shape, tensor.dtype) == (first_input.shape, first_input.dtype)
        if is_like_input and self.get_keys(path)[-1] in _AMBIGUOUS_LABEL_NAMES:
            raise ValueError(
                f"Cannot tell whether the model's {self.format_path(path)}, "
                f"{describe_value(tensor)}, is an input or the labels. Rename it to 'labels', or "
                f"to a name outside {_AMBIGUOUS_LABEL_NAMES} if it is an input."
            )

    def map_tensors(self, function: Callable[[InputPath, Tensor], Any]) -> "ModelCall":
        """Return this call with each tensor replaced by `function(path, tensor)`."""
        args, kwargs = (_map_tree(function, tree, ()) for tree in (self.args, self.kwargs))
        return ModelCall(args, kwargs, self.parameters)


def _map_tree(function: Callable[[InputPath, Tensor], Any], tree: Any, path: InputPath) -> Any:
    """Map over any mapping, sequence or dataclass; torch's pytree needs each type registered."""
    if isinstance(tree, Tensor):
        return function(path, tree) if tree.ndim else tree
    children = _get_children(tree)
    results = {key: _map_tree(function, child, (*path, key)) for key, child in children.items()}
    changes = {key: result for key, result in results.items() if result is not children[key]}
    if not changes:
        return tree
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))(results.values())
    if not isinstance(tree, Mapping):
        return dataclasses.replace(tree, **changes)
    mapping: Any = copy.copy(tree)
    mapping.update(changes)
    return mapping


def _get_children(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree) if field.init]
        return {name: getattr(tree, name) for name in names}
    return {}
