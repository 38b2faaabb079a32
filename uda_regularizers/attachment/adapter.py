"""The object that `attach` returns."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from .. import validation
from .._torch_compat import defer_static_graph_reduction
from ..data.model_call import ModelCall
from ..data.random_state import isolate_random_state, preserve_random_state
from ..diagnostics.diagnosis import Diagnosis, diagnose_calls
from ..models.batch_norm import BatchNormPolicy
from ..models.capture import FeatureCapture
from ..models.hooks import COMPILE_HINT
from ..models.teacher import EmaTeacher
from ..models.unwrapping import is_sharded
from ..tasks.task import SEGMENTATION, Task
from . import state
from .distributed import DataParallelGroup, find_running_ddp
from .objective import Objective
from .observer import SourceObserver, SourcePass
from .optimizer import OptimizerLink
from .options import AttachOptions
from .replay import get_autocast_options
from .runner import ForwardRunner
from .sampling import iterate_source_calls, iterate_target_calls
from .step_monitor import StepMonitor
from .task_check import UnknownTaskError, probe_task, reject_external_classifier


class Adapter(nn.Module):
    """What `attach` returns. Call it on the task loss.

    Args:
        options: The validated arguments of `attach`.

    Attributes:
        regularizers: Those that were passed to `attach`, or the recommended recipe.
        metrics: The last step's unweighted terms by name, as detached tensors.
        step: The optimizer steps taken, as a scalar tensor on the model's device.
        task: The given or inferred task. None until it is inferred, and if nothing depends on it.
        teacher: The EMA teacher, if a regularizer needs one.
    """

    step: Tensor

    def __init__(self, options: AttachOptions) -> None:
        super().__init__()
        model, regularizers = options.model, options.regularizers
        self.regularizers = regularizers
        self.teacher = (
            EmaTeacher(model, options.teacher_decay) if regularizers.needs_teacher else None
        )
        self.total_steps, self.task = options.total_steps, options.task
        self.metrics: dict[str, Tensor] = {}
        self.register_buffer("step", torch.zeros(()))
        self._options = options
        self._host_step = self._random_stream_count = 0
        self._fed_batch: Any = None
        self._first_call: tuple[ModelCall, dict[str, Any]] | None = None
        self._ddp: weakref.ref[nn.parallel.DistributedDataParallel] | None = None
        self._is_started = self._is_detached = self._is_suspended = self._is_paused = False
        self._is_head_checked = not (options.is_head_detected and regularizers.needs_target)
        self._is_task_settled = options.task not in (None, SEGMENTATION)
        self._is_sharded = is_sharded(model)
        self._sync_device_and_dtype()

        self._capture = FeatureCapture(model, options.heads if regularizers.needs_target else [])
        self._batch_norm = BatchNormPolicy(model, options.batch_norm)
        modules = model, options.local_module
        runner = ForwardRunner(
            *modules, self._capture, regularizers, self._batch_norm, options.augment, self.teacher
        )
        self._objective = Objective(
            model, options.heads, regularizers, runner, options.target, options.check_range
        )
        parameters = dict(self.named_parameters())
        if self._is_sharded or options.process_group is not None:
            group = self._join_group(options.process_group)
            if self._is_sharded:
                parameters = group.wrap_as_dtensors(parameters, options.anchor.device_mesh)  # type: ignore[attr-defined]
        self._link = OptimizerLink(options.optimizer, options.anchor, parameters)
        self._monitor = StepMonitor(model, options.optimizer, self.advance_step)
        self._observer = SourceObserver(
            *modules, self._capture, regularizers.draw_latent, self._create_pass
        )
        self._initial_state = state.copy_compactly(self.state_dict())

    def forward(self, loss: Tensor, domains: Tensor | None = None) -> Tensor:
        """Run the target passes, and add every regularizer's term to the task loss.

        Args:
            loss: The scalar batch mean, before any division for accumulation or loss scaling.
            domains: `(batch_size,)`, the source index, 0 to N - 1, of each source sample.

        Returns:
            The regularized scalar loss; `loss` itself in eval mode or under `no_grad`.

        Raises:
            RuntimeError: If the model or the attached optimizer did not run since the last call.
            ValueError: If the target batch does not fit the model, or the task is unknown.
        """
        return self._regularize(loss, domains)

    def feed(self, x_target: Any) -> None:
        """Give the next training forward pass its target batch.

        Args:
            x_target: A batch in any form that `attach(target=...)` may yield.
        """
        self._fed_batch = x_target

    @property
    def can_diagnose(self) -> bool:
        """Whether a step has run, with a `target` that `diagnose` can read."""
        return self._first_call is not None and self._options.target.can_peek

    def diagnose(self, source: Iterable[Any], max_rows: int = 2048) -> Diagnosis:
        """Like `udar.diagnose`, on the attached target, and with the model called as in training.

        Args:
            source: Labelled validation batches of the source. `target_transform` is applied.
            max_rows: The number of samples of each domain that are measured.

        Returns:
            The measurements.

        Raises:
            RuntimeError: If `can_diagnose` is false.
            ValueError: If a domain has fewer than 4 samples, or non-finite logits.
        """
        if self._first_call is None or not self.can_diagnose:
            raise RuntimeError(
                "Expected a training step on a re-iterable target= before uda.diagnose. "
                "Otherwise call udar.diagnose(model, source, target)."
            )
        (call, autocast_options), options, device = (
            self._first_call,
            self._options,
            self.step.device,
        )
        with preserve_random_state(device), torch.autocast(**autocast_options):
            # Every diagnosis of a run then measures the same samples.
            torch.default_generator.manual_seed(0)
            source_calls = iterate_source_calls(call, options.target, source, device, max_rows)
            target_calls = iterate_target_calls(call, options.target, device, max_rows)
            return diagnose_calls(
                options.model, options.heads, source_calls, target_calls, max_rows, self.task
            )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context in which the model and the optimizer behave as if not attached."""
        was_paused, self._is_paused = self._is_paused, True
        self._update_pause()
        try:
            with self._link.hide_gradients():
                yield
        finally:
            self._is_paused = was_paused
            self._update_pause()

    def set_suspended(self, is_suspended: bool) -> None:
        """Pause, and withdraw the regularizers' parameters from the optimizer; or undo that.

        This is for trainers that expect the optimizer to hold only the model's parameters between
        steps. While suspended, `state_dict` includes their optimizer state.

        Args:
            is_suspended: The new state.
        """
        self._is_suspended = is_suspended
        self._update_pause()
        if is_suspended:
            self._link.withdraw()
        else:
            self._link.join()

    def reset(self) -> None:
        """Return to the state after `attach`, as after a learning-rate search.

        It also clears the optimizer state of the regularizers' parameters. The model is unchanged.
        """
        self.load_state_dict(self._initial_state)
        self._link.reset()
        self._monitor.reset()
        self._observer.take_passes()
        self.metrics, self._fed_batch = {}, None
        if self._objective.group is not None:
            self._objective.group.broadcast_parameters(self)

    def detach(self) -> None:
        """Remove every hook, and withdraw the regularizers' parameters from the optimizer."""
        for component in (
            self._observer,
            self._capture,
            self._monitor,
            self._link,
        ):
            component.remove()
        self._batch_norm.close()
        if self._objective.group is not None:
            self._objective.group.remove()
        self._is_detached = True

    def advance_step(self, has_overflow: Tensor | None = None) -> None:
        """Count an optimizer step. The attached optimizer calls this, unless it is paused.

        Args:
            has_overflow: GradScaler's flag. If it is not 0, the step does not count.
        """
        self._observer.take_passes()
        self._host_step += 1
        increment = 1 if has_overflow is None else (has_overflow == 0).reshape(())
        if self.teacher is not None:
            self.teacher.update(self.step, increment)
        self.step.add_(increment)
        self.regularizers.after_step()

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format_version": state.FORMAT_VERSION,
            "regularizers": [type(regularizer).__name__ for regularizer in self.regularizers],
            "host_step": self._host_step,
            "started": self._is_started,
            "random_stream_count": self._random_stream_count,
            "task": asdict(self.task) if self.task and self._is_task_settled else None,
            "target": self._options.target.state_dict(),
            "optimizer": self._link.get_withdrawn_states(),
        }

    def set_extra_state(self, extra: Mapping[str, Any]) -> None:
        self._host_step, self._is_started = extra["host_step"], extra["started"]
        self._random_stream_count = extra["random_stream_count"]
        self._options.target.load_state_dict(extra["target"])
        if extra["task"] is not None and not self._is_task_settled:
            self._set_task(Task(**extra["task"]))
        if extra["optimizer"] is not None:
            self._link.load_states(extra["optimizer"])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        keys = [key for key in state_dict if key.startswith(prefix)]
        stored = {key.removeprefix(prefix): state_dict[key] for key in keys}
        stored = state.migrate_state(stored, self)
        state.validate_state(stored, self.state_dict())
        self._sync_device_and_dtype()
        # torch passes a copy, from which it then takes the entries of the submodules.
        state_dict.update({prefix + key: value for key, value in stored.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.compiler.disable
    def _regularize(self, loss: Tensor, domains: Tensor | None) -> Tensor:
        is_training = self._options.model.training and torch.is_grad_enabled()
        if self._observer.is_paused or not is_training:
            return loss
        if self._is_detached:
            raise RuntimeError("uda(loss) was called after uda.detach(). Attach again.")
        validation.validate_scalar_loss(loss)
        passes = self._observer.take_passes()
        if not passes:
            raise RuntimeError(
                "Expected a forward pass before uda(loss), got none since the last call. Call "
                "model(x), not model.forward or model.forward_features, in training mode, and call "
                f"uda(loss) once for it. {COMPILE_HINT}"
            )
        if self._first_call is None and self.regularizers.needs_target:
            self._first_call = passes[0].call.detach_tensors(), passes[0].autocast_options
        with defer_static_graph_reduction(self._ddp() if self._ddp else None):
            self._check_head_and_task(loss, passes)
            with self._isolate_random_state():
                loss, self.metrics = self._objective.compute(
                    loss, passes, domains, self._host_step, self.step, self.total_steps, self.task
                )
        self._monitor.record_loss(self.step.device)
        if loss.requires_grad and self.regularizers.needs_target:
            loss.register_hook(self._link.follow_model_zero_grad)
        return loss

    def _check_head_and_task(self, loss: Tensor, passes: Sequence[SourcePass]) -> None:
        model, heads = self._options.model, self._options.heads
        if not self._is_head_checked:
            reject_external_classifier(loss, passes[0], model, heads)
            self._is_head_checked = True
        if self._is_task_settled:
            return
        if not ((needs_task := self.regularizers.needs_task) or passes[0].activations.is_dense):
            return
        try:
            task = probe_task(loss, passes, heads, is_segmentation=self.task is not None)
        except UnknownTaskError:
            if needs_task:
                raise
            task, self._is_task_settled = None, True
        if task is not None:
            self._set_task(task)

    def _set_task(self, task: Task) -> None:
        self.regularizers.set_task(task)
        self.task, self._is_task_settled = task, True

    def _create_pass(self, call: ModelCall) -> SourcePass:
        """Called before each training-mode call of the model."""
        self._sync_device_and_dtype()
        self._sync_with_ddp()
        if not self._is_started:
            if not self._is_sharded and is_sharded(self._options.model):
                raise RuntimeError("The model was sharded after attach. Call fully_shard first.")
            self.regularizers.start()
            if self.teacher is not None:
                self.teacher.copy_model()
            self._is_started = True
        fed_batch, self._fed_batch = self._fed_batch, None
        source_pass = SourcePass(
            call,
            get_autocast_options(self.step.device),
            needs_replay=self.regularizers.needs_replay(self._host_step),
            needs_output_gradients=not self._is_task_settled and self.regularizers.needs_task,
            fed_batch=fed_batch,
        )
        if self._options.is_joint:
            with self._isolate_random_state():
                inputs = self._objective.draw_target_inputs(source_pass, self.step.device)
            source_pass.joint_inputs = inputs
        return source_pass

    def _isolate_random_state(self) -> contextlib.AbstractContextManager[None]:
        self._random_stream_count += 1
        rank = 0 if self._objective.group is None else self._objective.group.rank
        return isolate_random_state(self.step.device, self._random_stream_count, rank)

    def _update_pause(self) -> None:
        self._observer.is_paused = self._monitor.is_paused = self._is_paused or self._is_suspended

    def _sync_with_ddp(self) -> None:
        ddp = find_running_ddp(self._options.anchor)
        if ddp is None:
            return
        self._ddp = weakref.ref(ddp)
        self.regularizers.validate_ddp(ddp)
        if self._objective.group is None and ddp.process_group.size() > 1:
            self._join_group(ddp.process_group)
        if self._objective.group is not None:
            self._objective.group.synchronize = ddp.require_backward_grad_sync

    def _join_group(self, process_group: Any) -> DataParallelGroup:
        group = self._objective.group = DataParallelGroup(process_group)
        group.replicate(self)
        return group

    def _sync_device_and_dtype(self) -> None:
        """Follow the model's device and dtype, but never go below float32."""
        anchor = self._options.anchor
        dtype = torch.float64 if anchor.dtype == torch.float64 else torch.float32
        if (self.step.device, self.step.dtype) != (anchor.device, dtype):
            self.to(anchor.device, dtype)
