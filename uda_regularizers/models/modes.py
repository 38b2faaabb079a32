"""Contexts that change a model temporarily."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..second_order.finite_difference import swap_data


@contextlib.contextmanager
def override_attributes(modules: Iterable[nn.Module], values: dict[str, Any]) -> Iterator[None]:
    """Set plain attributes on exactly these modules, and restore them on exit."""
    # Through __dict__, as nn.Module.__setattr__ adds measurable overhead to a GPU step.
    namespaces = [vars(module) for module in modules]
    originals = [{name: namespace[name] for name in values} for namespace in namespaces]
    for namespace in namespaces:
        namespace.update(values)
    try:
        yield
    finally:
        for namespace, original in zip(namespaces, originals, strict=True):
            namespace.update(original)


@contextlib.contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Discard the changes that the enclosed code makes to buffers, such as running statistics."""
    buffers = list(model.buffers())
    with swap_data(buffers, [buffer.detach().clone() for buffer in buffers]):
        yield
