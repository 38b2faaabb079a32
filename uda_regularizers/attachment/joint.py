"""`forward="joint"`: concatenate source and target in the user's call of the model."""

from typing import Any

from torch import Tensor

from .._torch_compat import tree_map_only
from ..data.conversion import concatenate_batches
from ..data.model_call import Inputs, ModelCall
from ..models.activations import Activations
from ..validation import describe_value


def concatenate_call(source_call: ModelCall, target_inputs: Inputs) -> ModelCall:
    """Return `source_call` with the target's samples appended to each batched input."""
    label_paths = [path for path in source_call.tensors if path not in source_call.inputs]
    if label_paths:
        raise ValueError(
            'forward="joint" has no target labels for the model\'s '
            f"{source_call.format_path(label_paths[0])}. Compute the loss outside the model, or "
            'pass forward="separate".'
        )
    return source_call.replace_inputs({
        path: concatenate_batches(source_call.inputs[path], target)
        for path, target in target_inputs.items()
    })  # fmt: skip


def split_results(
    output: Any, activations: Activations, source_size: int, joint_size: int
) -> tuple[Any, Activations, Activations]:
    """Return the source's slice of `output`, and the activations of the source and the target."""

    def select_source(tensor: Tensor) -> Tensor:
        if tensor.ndim and tensor.shape[0] != joint_size:
            raise ValueError(
                'forward="joint" needs every output to be batched like the input, with '
                f"{joint_size} samples, got {describe_value(tensor)}. "
                'Pass forward="separate".'
            )
        return tensor[:source_size] if tensor.ndim else tensor

    select_source(activations.logits)
    source, target = activations.split([source_size, joint_size - source_size])
    return tree_map_only(Tensor, select_source, output), source, target
