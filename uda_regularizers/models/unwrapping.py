"""Find the user's module inside its wrappers, and reject unsupported wrappers."""

from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from .._torch_compat import get_compiled_module
from ..validation import describe_value

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

DATA_PARALLEL_ERROR = (
    "Expected one model for each process, got nn.DataParallel. Use DistributedDataParallel."
)


def unwrap_model(model: object) -> nn.Module:
    """Return the user's module, inside DDP and `torch.compile`."""
    if isinstance(model, nn.DataParallel):
        raise TypeError(DATA_PARALLEL_ERROR)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected model to be an nn.Module, got {describe_value(model)}.")
    compiled = get_compiled_module(model)
    return model if compiled is None else unwrap_model(compiled)


def get_local_module(model: nn.Module) -> nn.Module:
    """Return the outermost wrapper that runs no DDP forward pass, so that it stays compiled."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return get_local_module(model.module)
    compiled = get_compiled_module(model)
    if isinstance(compiled, nn.parallel.DistributedDataParallel):
        return get_local_module(compiled)
    return model


def reject_flattened_parameters(*objects: object) -> None:
    """Raise if one of `objects`, a module or an optimizer, belongs to DeepSpeed or FSDP1."""
    for value in objects:
        if type(value).__module__.startswith("deepspeed."):
            raise TypeError(
                f"DeepSpeed is not supported, got {describe_value(value)}: its optimizer would not "
                "train the regularizers' parameters. Use DistributedDataParallel or fully_shard."
            )
        if type(value).__name__ == "FullyShardedDataParallel":
            raise TypeError(
                "FullyShardedDataParallel (FSDP1) is not supported, because it flattens the head's "
                "weight. Use torch.distributed.fsdp.fully_shard (FSDP2)."
            )


def is_distributed_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, without the cost of importing that class."""
    return hasattr(tensor, "device_mesh")


def is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP2 shards a parameter of `model`."""
    return any(map(is_distributed_tensor, model.parameters()))


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, or any other tensor itself."""
    return cast("DTensor", tensor).to_local() if is_distributed_tensor(tensor) else tensor


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return all shards of a `DTensor` as one tensor, or any other tensor itself."""
    return cast("DTensor", tensor).full_tensor() if is_distributed_tensor(tensor) else tensor
