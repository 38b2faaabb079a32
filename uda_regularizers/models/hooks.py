"""Module hooks that copies, pickles and exports of the module do not include."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._torch_compat import HOOK_FLAG_TABLES, HOOK_TABLES, is_data_parallel_replica
from .unwrapping import DATA_PARALLEL_ERROR

COMPILE_HINT = (
    "A graph that torch.compile built before attach skips new hooks, even if it was built for "
    "another instance: call torch.compiler.reset() after attach."
)


class HookSet:
    """Hooks that run outside compiled graphs, and only on the module they were registered on.

    Args:
        is_enabled: Whether the hooks run. A compiler traces it, so disabled hooks break no graph.
    """

    def __init__(self, is_enabled: Callable[[], bool]) -> None:
        self._is_enabled = is_enabled
        self._handles: list[RemovableHandle] = []
        self._modules: set[nn.Module] = set()

    def add_pre_hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        """Register `hook(args, ...)`, with the `options` of `register_forward_pre_hook`."""
        wrapper = self._wrap_hook(module, hook)
        self._handles.append(module.register_forward_pre_hook(wrapper, **options))

    def add_post_hook(self, module: nn.Module, hook: Callable[..., Any], **options: bool) -> None:
        """Register `hook(args, ..., output)`, with the `options` of `register_forward_hook`."""
        wrapper = self._wrap_hook(module, hook)
        self._handles.append(module.register_forward_hook(wrapper, **options))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module in self._modules:
            if not _get_hook_ids(module):
                vars(module).pop("__getstate__", None)
        self._handles.clear()
        self._modules.clear()

    def _wrap_hook(self, module: nn.Module, hook: Callable[..., Any]) -> "_Hook":
        self._modules.add(module)
        # copy and pickle look this up on the instance, so the module's class is not modified.
        vars(module)["__getstate__"] = _StateWithoutHooks(module)
        return _Hook(module, hook, self._is_enabled)


def has_hooks(model: nn.Module) -> bool:
    """Return whether a `HookSet` has a hook on `model` or a submodule."""
    return any(_get_hook_ids(module) for module in model.modules())


def _get_hook_ids(module: nn.Module) -> set[int]:
    hooks = [item for table in HOOK_TABLES for item in getattr(module, table).items()]
    return {hook_id for hook_id, hook in hooks if isinstance(hook, _Hook)}


def _ignore_hook_call(*_: object) -> None:
    """Replaces a hook in a module that copies itself without `__getstate__`."""


class _Hook:
    def __init__(
        self, module: nn.Module, function: Callable[..., Any], is_enabled: Callable[[], bool]
    ) -> None:
        self._module, self._function, self._is_enabled = module, function, is_enabled

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        return self._run_eagerly(module, *arguments) if self._is_enabled() else None

    @torch.compiler.disable
    def _run_eagerly(self, module: nn.Module, *arguments: Any) -> Any:
        if is_data_parallel_replica(module):
            raise RuntimeError(DATA_PARALLEL_ERROR)
        return self._function(*arguments) if module is self._module else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        return _ignore_hook_call


class _StateWithoutHooks:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self) -> dict[str, Any]:
        state = dict(type(self._module).__getstate__(self._module))
        del state["__getstate__"]
        hook_ids = _get_hook_ids(self._module)
        for table in HOOK_TABLES + HOOK_FLAG_TABLES:
            state[table] = OrderedDict(
                (hook_id, hook) for hook_id, hook in state[table].items() if hook_id not in hook_ids
            )
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StateWithoutHooks":
        return _StateWithoutHooks(memo[id(self._module)])
