"""Observe the user's training-mode calls of the model."""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat import is_in_backward, tree_leaves
from ..data.model_call import Inputs, ModelCall
from ..data.padding import find_valid_mask
from ..models.activations import Activations
from ..models.capture import DrawLatent, FeatureCapture, Recording
from ..models.hooks import HookSet
from ..second_order.finite_difference import Replay
from ..tasks import OutputGradient
from . import joint
from .replay import Replayer, Snapshot


@dataclass(eq=False)
class SourcePass:
    """One training-mode call of the model by the user.

    Attributes:
        call: The user's arguments.
        autocast_options: The precision of the call.
        needs_replay: Whether the call will be repeated.
        needs_output_gradients: Whether the task is still to be inferred.
        fed_batch: The target batch passed to `feed` for this call.
        joint_inputs: Under `forward="joint"`, the target inputs to append.
        joint_target: Under `forward="joint"`, their activations.
        head_outputs: The heads' outputs, by head index.
        output_gradients: Filled by a backward pass, for the outputs that are shaped like logits.
    """

    call: ModelCall
    autocast_options: dict[str, Any]
    needs_replay: bool
    needs_output_gradients: bool
    fed_batch: Any = None
    joint_inputs: Inputs | None = None
    joint_target: Activations | None = None
    activations: Activations = field(init=False)
    head_outputs: dict[int, Tensor] = field(default_factory=dict)
    output_gradients: list[OutputGradient] = field(default_factory=list)
    replay: Replay | None = None


class _GraphOwnedPass:
    """Referenced only by the autograd graph, so that a pass is freed with its output."""

    def __init__(self, source_pass: SourcePass) -> None:
        self.passes = [source_pass]


class SourceObserver:
    """The hooks that record each `SourcePass`. By default they change no value.

    Args:
        model: The user's module.
        local_module: `model`, or its `torch.compile` wrapper.
        capture: The hooks on the heads.
        draw_latent: May replace a head's logits with a sample.
        create_pass: Called before each training-mode call.
    """

    def __init__(
        self,
        model: nn.Module,
        local_module: nn.Module,
        capture: FeatureCapture,
        draw_latent: DrawLatent | None,
        create_pass: Callable[[ModelCall], SourcePass],
    ) -> None:
        self.is_paused = False
        self._model, self._capture = model, capture
        self._draw_latent, self._create_pass = draw_latent, create_pass
        self._parameters = inspect.signature(model.forward).parameters
        self._replayer = Replayer(model, local_module)
        # A separate flag, so that a compiler that traces the hooks guards on no tensor.
        self._is_running = False
        self._running_pass: tuple[SourcePass, ModelCall, Snapshot | None] | None = None
        self._finished_passes: list[Callable[[], _GraphOwnedPass | None]] = []
        self._hooks = HookSet(lambda: model.training or self._is_running)
        # First, to see the user's own arguments, and because the model may itself be the head.
        self._hooks.add_pre_hook(model, self._before_model, with_kwargs=True, prepend=True)
        self._hooks.add_post_hook(model, self._after_model, always_call=True)

    def take_passes(self) -> list[SourcePass]:
        """Return the passes since the last call whose output is still in use."""
        self._discard_interrupted_pass()
        owners = [reference() for reference in self._finished_passes]
        self._finished_passes = []
        return [owner.passes.pop() for owner in owners if owner is not None]

    def remove(self) -> None:
        self._hooks.remove()
        self.take_passes()

    def _discard_interrupted_pass(self) -> None:
        """After a `KeyboardInterrupt`, torch does not call `_after_model`."""
        if self._is_running:
            self._capture.stop()
            self._running_pass, self._is_running = None, False

    def _before_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._discard_interrupted_pass()
        is_internal_pass = self._capture.is_recording
        if is_internal_pass or self.is_paused:
            return None
        if not (self._model.training and torch.is_grad_enabled()):
            return None
        if is_in_backward():
            if not self._capture.heads:
                return None
            raise RuntimeError(
                "The whole model was run again inside a backward pass, where its features cannot "
                "be captured. Checkpoint its blocks (timm: model.set_grad_checkpointing())."
            )
        source_pass = self._create_pass(call := ModelCall(args, kwargs, self._parameters))
        if source_pass.joint_inputs is not None:
            call = joint.concatenate_call(call, source_pass.joint_inputs)
        snapshot = self._replayer.take_snapshot(call) if source_pass.needs_replay else None
        self._running_pass, self._is_running = (source_pass, call, snapshot), True
        self._capture.start(Recording(self._draw_latent, valid_mask=find_valid_mask(call)))
        return call.args, call.kwargs

    def _after_model(self, args: tuple[Any, ...], output: Any) -> Any:
        if self._running_pass is None:
            return None
        (source_pass, call, snapshot), recording = self._running_pass, self._capture.stop()
        self._running_pass, self._is_running = None, False
        if output is None:  # The model raised an exception.
            return None
        activations = self._capture.get_activations(recording, output)
        source_pass.head_outputs = recording.head_outputs
        if source_pass.needs_output_gradients and not activations.is_dense:
            _record_output_gradients(output, activations.logits.shape, source_pass.output_gradients)
        if snapshot is not None:

            def rerun(module: nn.Module) -> Any:
                forward = functools.partial(call.run, module)
                return self._capture.run(forward, self._draw_latent, False, recording.valid_mask)

            results = output, activations
            source_pass.replay, results = self._replayer.cut_graph(snapshot, results, rerun)
            output, activations = results
        if source_pass.joint_inputs is not None:
            output, activations, source_pass.joint_target = joint.split_results(
                output, activations, source_pass.call.batch_size, call.batch_size
            )
        source_pass.activations = activations
        self._bind_to_graph(source_pass, recording, output)
        return output

    def _bind_to_graph(self, source_pass: SourcePass, recording: Recording, output: Any) -> None:
        # A node upstream of a tensor in `source_pass` would close an uncollectable cycle.
        tensors = list(recording.forwarded_outputs.values())
        if source_pass.replay is not None or not tensors:
            tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        owner = _GraphOwnedPass(source_pass)
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        for node in nodes:
            node.metadata["uda_regularizers"] = owner
        self._finished_passes = [
            reference for reference in self._finished_passes if reference() is not None
        ]
        self._finished_passes.append(weakref.ref(owner) if nodes else lambda: owner)


def _record_output_gradients(
    output: Any, logits_shape: torch.Size, results: list[OutputGradient]
) -> None:
    """Use hooks, as a reference to `output` in the `SourcePass` would create a cycle."""

    def record_gradient(value: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            results.append(OutputGradient(value[:, None], gradient.detach()[:, None]))

    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.shape == logits_shape:
            leaf.register_hook(functools.partial(record_gradient, leaf.detach().clone()))
