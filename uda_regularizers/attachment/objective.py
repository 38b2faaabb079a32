"""Turn the task loss and the recorded passes into the regularized loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import select_target_inputs
from ..data.conversion import convert_inputs, validate_ranges
from ..data.model_call import Inputs
from ..data.target_stream import TargetStream
from ..models.heads import Head
from ..regularizers.base import LossContext, Term
from ..regularizers.collection import RegularizerCollection
from ..tasks import Task
from .distributed import DataParallelGroup
from .gathering import build_representations
from .observer import SourcePass
from .reduction import ReducedPasses, read_loss_gradient, reduce_passes
from .runner import ForwardRunner, TargetPasses


class Objective:
    """Runs the target passes, adds the terms, and applies the transform of the whole loss.

    Attributes:
        group: The ranks that share a batch, once they are known.
    """

    def __init__(
        self,
        model: nn.Module,
        heads: Sequence[Head],
        regularizers: RegularizerCollection,
        runner: ForwardRunner,
        target: TargetStream,
        check_range: bool,
    ) -> None:
        self.group: DataParallelGroup | None = None
        self._regularizers, self._runner, self._target = regularizers, runner, target
        self._check_range = check_range
        names: dict[Tensor, str] = {value: name for name, value in model.named_parameters()}
        self._context = LossContext(model, heads, parameter_names=names)

    def draw_target_inputs(
        self, source_pass: SourcePass, device: torch.device, is_batch_first: bool = True
    ) -> Inputs:
        """Return the target inputs for `source_pass`: its fed batch, or else the stream's next."""
        call = source_pass.call
        if source_pass.fed_batch is None:
            inputs = self._target.draw_inputs(call, device, is_batch_first)
        else:
            inputs = select_target_inputs(call, source_pass.fed_batch)
        inputs = convert_inputs(call, inputs)
        if self._check_range:
            for path, target in inputs.items():
                validate_ranges(call.inputs[path], target)
            self._check_range = False
        return inputs

    def compute(
        self,
        loss: Tensor,
        passes: Sequence[SourcePass],
        domains: Tensor | None,
        host_step: int,
        step: Tensor,
        total_steps: int | None,
        task: Task | None,
    ) -> Term:
        """Return the regularized loss and its metrics. The terms are averaged over `passes`."""
        reduced_passes = []
        for source_pass in passes if self._regularizers.needs_target else ():
            # Before the target's passes: after a partial backward pass, FSDP2 frees their weights.
            gradient = read_loss_gradient(loss, source_pass, self._context.heads, task)
            targets = self._run_target(source_pass, step.device, task)
            options = gradient, task, self._regularizers.max_position_count
            reduced_passes.append(
                reduce_passes(source_pass.activations, targets, domains, *options)
            )
        loss, batch_sizes = self._synchronize_batch_sizes(loss, passes, reduced_passes, step.device)
        metrics: dict[str, Tensor] = {}
        schedule: dict[str, Any] = {
            "step": step,
            "host_step": host_step,
            "total_steps": total_steps,
        }
        for index, reduced in enumerate(reduced_passes):
            sizes = batch_sizes[2 * index : 2 * index + 2]
            batch = build_representations(reduced, self.group, sizes, **schedule)
            loss, pass_metrics = self._regularizers.add_terms(loss, batch, 1 / len(passes))
            for name, value in pass_metrics.items():
                metrics[name] = metrics[name].lerp(value, 1 / (index + 1)) if index else value
        replays = [source_pass.replay for source_pass in passes if source_pass.replay is not None]
        replays += [replay for reduced in reduced_passes for replay in reduced.targets.replays]
        context = self._context._replace(
            step=host_step,
            replays=replays,
            average=None if self.group is None else self.group.average,
        )
        loss, transform_metrics = self._regularizers.transform_loss(loss, context)
        return loss, metrics | transform_metrics

    def _run_target(
        self, source_pass: SourcePass, device: torch.device, task: Task | None
    ) -> TargetPasses:
        is_batch_first = len(source_pass.activations.logits) == source_pass.call.batch_size
        inputs = source_pass.joint_inputs or self.draw_target_inputs(
            source_pass, device, is_batch_first
        )
        with torch.autocast(**source_pass.autocast_options):
            return self._runner.run_target(
                source_pass.call, inputs, source_pass.joint_target, source_pass.needs_replay, task
            )

    def _synchronize_batch_sizes(
        self,
        loss: Tensor,
        passes: Sequence[SourcePass],
        reduced_passes: Sequence[ReducedPasses],
        device: torch.device,
    ) -> tuple[Tensor, list[list[int]]]:
        """Weight `loss` by this rank's batch size, and return all ranks' sizes for each pass."""
        if self.group is None:
            return loss, []
        counts = [passes[0].call.batch_size]
        for reduced in reduced_passes:
            counts += [len(reduced.source.logits), len(reduced.targets.target.logits)]
        input_sizes, *batch_sizes = self.group.exchange_counts(counts, device)
        if len(set(input_sizes)) > 1:
            loss = loss * (counts[0] * self.group.size / sum(input_sizes))
        return loss, batch_sizes
