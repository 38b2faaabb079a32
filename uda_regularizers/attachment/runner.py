"""Run the passes that the regularizers need besides the user's own, each one once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.augmentation import Augment, augment_inputs
from ..data.model_call import Inputs, ModelCall
from ..data.padding import find_valid_mask
from ..models.activations import Activations
from ..models.batch_norm import BatchNormPolicy
from ..models.capture import DrawLatent, FeatureCapture
from ..models.teacher import EmaTeacher
from ..regularizers.collection import RegularizerCollection
from ..second_order.finite_difference import Replay
from ..tasks import Task
from .replay import Replayer


class TargetPasses(NamedTuple):
    """The activations of one target batch, with None for a pass that no regularizer needs."""

    target: Activations
    augmented: Activations | None = None
    teacher: Activations | None = None
    replays: Sequence[Replay] = ()


class ForwardRunner:
    """Runs the model on a target batch, on a perturbed view of it, and with the teacher's weights.

    Args:
        model: The user's module.
        local_module: The module to call: `model`, or its `torch.compile` wrapper.
        capture: The hooks on `model`.
        regularizers: They declare which passes are needed.
        batch_norm: Sets the statistics of each pass.
        augment: Creates the perturbed view.
        teacher: Required if a regularizer needs it.
    """

    def __init__(
        self,
        model: nn.Module,
        local_module: nn.Module,
        capture: FeatureCapture,
        regularizers: RegularizerCollection,
        batch_norm: BatchNormPolicy,
        augment: Augment | None,
        teacher: EmaTeacher | None,
    ) -> None:
        self._model, self._local_module, self._capture = model, local_module, capture
        self._regularizers, self._batch_norm = regularizers, batch_norm
        self._augment, self._teacher = augment, teacher
        self._replayer = Replayer(model, local_module)

    def run_target(
        self,
        source_call: ModelCall,
        inputs: Inputs,
        target: Activations | None = None,
        needs_replay: bool = False,
        task: Task | None = None,
    ) -> TargetPasses:
        """Run `source_call` on the target's `inputs`, except for a known `target` pass."""
        replays: list[Replay] = []
        call, augmented, teacher = source_call.replace_inputs(inputs), None, None
        valid_mask, regularizers = find_valid_mask(call), self._regularizers
        choose_overrides = functools.partial(
            self._batch_norm.choose_overrides,
            source_size=source_call.batch_size,
            target_size=call.batch_size,
        )
        prefers_source = regularizers.prefers_source_statistics
        run_student = functools.partial(
            self._run_student, replays if needs_replay else None, valid_mask
        )
        try:
            view = None
            if regularizers.needs_augmented_view and self._augment is not None:
                # Before any pass, as a model may modify its input in place.
                keeps_positions = task is not None and task.keeps_positions
                view = augment_inputs(self._augment, source_call, inputs, keeps_positions)
            if self._teacher is not None:
                overrides = choose_overrides(prefers_source, is_view=True)
                with self._teacher.activate(), self._batch_norm.apply_overrides(overrides):
                    forward = functools.partial(call.run, self._model)
                    teacher = self._capture.run(forward, valid_mask=valid_mask)[1]
            if target is None:
                overrides = choose_overrides(prefers_source, is_view=False)
                with torch.set_grad_enabled(regularizers.needs_target_gradient):
                    target = run_student(call, overrides, regularizers.draw_latent)
            elif regularizers.detaches_features:
                # The gradient of a joint pass's logits would reach the encoder.
                overrides = choose_overrides(prefers_source, is_view=True)
                target = target._replace(logits=run_student(call, overrides).logits)
            if view is not None:
                overrides = choose_overrides(prefers_source, is_view=True)
                augmented = run_student(source_call.replace_inputs(view), overrides)
        except (RuntimeError, ValueError, AssertionError) as error:
            _explain_shape_mismatch(error, source_call, inputs)
            raise
        return TargetPasses(target, augmented, teacher, replays)

    def _run_student(
        self,
        replays: list[Replay] | None,
        valid_mask: Tensor | None,
        call: ModelCall,
        overrides: dict[str, Any],
        draw_latent: DrawLatent | None = None,
    ) -> Activations:
        """Run a pass. If it is differentiable and `replays` is a list, append its replay."""
        detaches = self._regularizers.detaches_features

        def run_pass(module: nn.Module) -> Activations:
            with self._batch_norm.apply_overrides(overrides):
                forward = functools.partial(call.run, module)
                return self._capture.run(forward, draw_latent, detaches, valid_mask)[1]

        if replays is None or not torch.is_grad_enabled():
            return run_pass(self._local_module)
        snapshot = self._replayer.take_snapshot(call)
        replay, activations = self._replayer.cut_graph(
            snapshot, run_pass(self._local_module), run_pass
        )
        replays.append(replay)
        return activations


def _explain_shape_mismatch(error: Exception, source_call: ModelCall, inputs: Inputs) -> None:
    """Raise a `ValueError` from `error` if the target's samples are shaped unlike the source's."""
    if isinstance(error, torch.OutOfMemoryError):
        return
    for path, target in inputs.items():
        source = source_call.inputs[path]
        if source.shape[1:] != target.shape[1:]:
            raise ValueError(
                f"The model failed on a target batch whose {source_call.format_path(path)} has "
                f"another shape: source {tuple(source.shape)} and target {tuple(target.shape)}. "
                f"Give both the same transform. The model's error: {error}"
            ) from error
