"""Every private torch name that the library uses, because torch 2.11 has no public equivalent."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

__all__ = ["BatchNorm", "tree_leaves", "tree_map_only"]

assert_async = torch._assert_async
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sub = torch._foreach_sub
softmax_backward = torch._softmax_backward_data

# The attributes of a module that hold its forward hooks, and their flags, by handle id.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAG_TABLES = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def is_functorch_active() -> bool:
    """Return whether the caller runs inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    """Return whether the caller runs inside `forward_ad.dual_level`."""
    return forward_ad._current_level >= 0


def is_dispatch_mode_active() -> bool:
    """Return whether a `TorchDispatchMode` intercepts operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_proxy_mode_active() -> bool:
    """Return whether `make_fx` is tracing."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_in_backward() -> bool:
    """Return whether the autograd engine is running the caller."""
    return torch._C._current_graph_task_id() != -1


def get_next_sequence_number() -> int:
    """Return the sequence number of the next autograd node that this thread creates."""
    return torch.autograd._get_sequence_nr()


def get_running_sequence_number() -> int | None:
    """Return the sequence number of the autograd node that is executing, if there is one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def get_saved(node: Any, name: str) -> Any:
    """Return the tensor or argument that an autograd node saved under `name`."""
    return getattr(node, f"_saved_{name}")


def has_unpack_hook(node: Any, name: str) -> bool:
    """Return whether a saved-tensor hook, such as checkpointing's, restores the tensor `name`."""
    return getattr(node, f"_raw_saved_{name}").unpack_hook is not None


def override_saved(node: Any, name: str, convert: Callable[[Tensor], Tensor]) -> None:
    """Make an autograd node's backward pass use `convert(tensor)` for its saved tensor `name`."""
    getattr(node, f"_raw_saved_{name}").register_hooks(Tensor.detach, convert)


def get_output_dtype(node: Any) -> torch.dtype:
    """Return the dtype of the first forward output of an autograd node."""
    return node._input_metadata[0].dtype


def get_view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of."""
    return tensor._base


def get_compiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None for any other module."""
    return module._modules.get("_orig_mod")


def is_data_parallel_replica(module: nn.Module) -> bool:
    """Return whether `nn.DataParallel` created `module`."""
    return getattr(module, "_is_replica", False)


def share_module_contents(module: nn.Module, owner: nn.Module) -> None:
    """Make `module` hold the children, parameters and buffers of `owner`, later ones included."""
    module._modules, module._parameters = owner._modules, owner._parameters
    module._buffers = owner._buffers


def get_step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Return the hooks of `optimizer.register_step_pre_hook`."""
    return list(optimizer._optimizer_step_pre_hooks.values())


def get_active_ddp() -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is running."""
    return DistributedDataParallel._get_active_ddp_module()


@contextlib.contextmanager
def defer_static_graph_reduction(ddp: DistributedDataParallel | None) -> Iterator[None]:
    """Keep `static_graph=True` from treating a partial backward pass as the first iteration."""
    if ddp is None or not ddp.static_graph:
        yield
        return
    was_enqueued = ddp._static_graph_delay_allreduce_enqueued
    ddp._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        ddp._static_graph_delay_allreduce_enqueued = was_enqueued


def clear_loader_iterator(loader: DataLoader[Any]) -> None:
    """Drop the iterator that a persistent or stateful loader keeps between `iter` calls."""
    loader._iterator = None
