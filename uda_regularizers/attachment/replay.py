"""Run a forward pass again with the same inputs, random draws and precision."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_compat import tree_leaves, tree_map_only
from ..data.model_call import ModelCall
from ..data.random_state import (
    get_random_states,
    is_capturing_graph,
    preserve_random_state,
    set_random_states,
)
from ..models.modes import preserve_buffers
from ..second_order import graph
from ..second_order.finite_difference import Replay

type Rerun = Callable[[nn.Module], Any]
"""Repeats a pass by calling the given module, and returns a tree of tensors."""


def get_autocast_options(device: torch.device) -> dict[str, Any]:
    """Return the arguments of `torch.autocast` that reproduce the current precision."""
    return {
        "device_type": device.type,
        "enabled": torch.is_autocast_enabled(device.type),
        "dtype": torch.get_autocast_dtype(device.type),
        "cache_enabled": torch.is_autocast_cache_enabled(),
    }


class Snapshot(NamedTuple):
    """The inputs, random state and precision at the start of a forward pass."""

    call: ModelCall
    device: torch.device
    random_states: list[Tensor] | None
    autocast_options: dict[str, Any]


class Replayer:
    """Creates replays of either source or target passes, for the finite-difference penalty.

    Args:
        model: The user's module.
        local_module: The module to call: `model`, or its `torch.compile` wrapper.
    """

    def __init__(self, model: nn.Module, local_module: nn.Module) -> None:
        self._model, self._local_module = model, local_module
        self._verified_module: nn.Module | None = None
        self._is_random = True

    def take_snapshot(self, call: ModelCall) -> Snapshot:
        device = next(self._model.parameters()).device
        is_capturing = is_capturing_graph(device)
        if is_capturing and self._is_random:
            raise RuntimeError(
                "A CUDA graph cannot repeat random draws (dropout, KL's sample), and the "
                'finite-difference penalty must. Use method="exact".'
            )
        random_states = None if is_capturing else get_random_states(device)
        return Snapshot(call, device, random_states, get_autocast_options(device))

    def cut_graph[Tree](
        self, snapshot: Snapshot, results: Tree, rerun: Rerun
    ) -> tuple[Replay, Tree]:
        """Return the replay of a finished pass, and its `results` detached from the model."""
        outputs = _get_differentiable_leaves(results)

        def replay_pass(module: nn.Module) -> Sequence[Tensor]:
            with contextlib.ExitStack() as stack:
                if snapshot.random_states is not None:
                    stack.enter_context(preserve_random_state(snapshot.device))
                    set_random_states(snapshot.device, snapshot.random_states)
                stack.enter_context(torch.autocast(**snapshot.autocast_options))
                stack.enter_context(preserve_buffers(self._model))
                return _get_differentiable_leaves(rerun(module))

        if self._verified_module is None:
            states = snapshot.random_states or [], get_random_states(snapshot.device)
            self._is_random = not all(map(torch.equal, *states))
            self._verified_module = self._find_reproducing_module(outputs, replay_pass)
        module = self._verified_module
        detached_outputs = [output.detach().requires_grad_() for output in outputs]
        for leaf in detached_outputs:
            leaf.register_post_accumulate_grad_hook(_reject_direct_backward)
        leaves = iter(detached_outputs)
        # Copies, because a leaf cannot be modified in place.
        detached_results = tree_map_only(
            Tensor, lambda tensor: next(leaves).clone() if tensor.grad_fn else tensor, results
        )
        inputs = [tensor for tensor in snapshot.call.tensors.values() if tensor.requires_grad]
        return Replay(
            inputs, outputs, detached_outputs, lambda: replay_pass(module)
        ), detached_results

    def _find_reproducing_module(self, outputs: Sequence[Tensor], replay_pass: Rerun) -> nn.Module:
        """Return the eager or compiled module whose replay reproduces `outputs`."""
        for module in dict.fromkeys([self._local_module, self._model]):
            if _are_close(outputs, replay_pass(module)):
                return module
        # Compiled code draws other random numbers than eager code does.
        nodes = graph.collect_nodes([output.grad_fn for output in outputs])
        if any(type(node).__name__ == "CompiledFunctionBackward" for node in nodes):
            compiled: Any = torch.compile(self._model)
            if _are_close(outputs, replay_pass(compiled)):
                return compiled
        raise RuntimeError(
            "The finite-difference penalty runs the model twice, but a second run with the same "
            "random state gave other outputs. Draw the model's random numbers from torch's default "
            'generator, or use method="exact".'
        )


def _get_differentiable_leaves(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.grad_fn]


def _are_close(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Compare up to rounding. A non-finite batch is inconclusive, and passes."""
    tolerance = 0.1 if any(tensor.element_size() < 4 for tensor in first) else 0.01
    pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(first, second, strict=True)]
    return not any((a - b).norm() > tolerance * a.norm() for a, b in pairs)


def _reject_direct_backward(_: Tensor) -> None:
    raise RuntimeError(
        "With the finite-difference penalty, gradients reach the model through uda(loss) alone, "
        "but a backward pass reached its output by another path. Add up every term first, and call "
        "uda(loss) last."
    )
