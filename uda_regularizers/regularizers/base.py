"""The interface of a regularizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import validation
from ..latent import Gaussian
from ..models.heads import Head, get_in_features, get_out_features
from ..representations import Representations
from ..second_order.finite_difference import Replay
from ..tasks import TASKS, Task

NEGLIGIBLE_WEIGHT = 1e-6

type Term = tuple[Tensor, dict[str, Tensor]]
"""The weighted loss, and its unweighted components by name."""


class ModelInfo(NamedTuple):
    """The description of the model that `attach` passes to `Regularizer.build`.

    Args:
        heads: The layers that produce the logits.
        has_latent: Whether the model has a `GaussianLatent`.
        shares_batch_statistics: Whether a batch norm receives both domains as one batch.
        is_sharded: Whether FSDP2 shards the model.
    """

    heads: Sequence[Head]
    has_latent: bool
    shares_batch_statistics: bool = False
    is_sharded: bool = False

    @property
    def num_features(self) -> int:
        """The total number of inputs of all heads."""
        return sum(get_in_features(head) for head in self.heads)

    @property
    def num_classes(self) -> int:
        """The number of outputs of each head."""
        return get_out_features(self.heads[0])


class LossContext(NamedTuple):
    """The step whose loss `Regularizer.transform_loss` receives.

    Attributes:
        model: The attached model, if there is one.
        heads: Its heads, if a regularizer needs them.
        step: Optimizer steps taken.
        replays: The step's forward passes, if `needs_replay` returned True.
        parameter_names: The names of the model's parameters, for error messages.
        average: Turns this rank's gradients into the global batch's.
    """

    model: nn.Module | None = None
    heads: Sequence[Head] = ()
    step: int = 0
    replays: Sequence[Replay] = ()
    parameter_names: Mapping[Tensor, str] | None = None
    average: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None


class Regularizer(nn.Module):
    """A loss on `Representations`. A new method subclasses this and implements `compute`.

    The class attributes declare its required inputs, and `attach` computes each input once for all
    regularizers. It reads all but `needs_target`, `needs_teacher` and `transforms_loss` again in
    every step.

    Args:
        weight: The factor of the term. 0 turns the regularizer off.

    Raises:
        TypeError: If `weight` is not a number.
        ValueError: If `weight` is negative or not finite.

    Attributes:
        metrics: The last call's unweighted terms by name, detached.
        tasks: The names of the tasks that the method supports.
        needs_target: Whether `compute` is called, with the features and logits of both domains.
        needs_target_gradient: Whether the unperturbed target pass has to be differentiable.
        needs_augmented_view: Whether it reads `augmented_features` or `augmented_logits`.
        needs_teacher: Whether it reads `teacher_features` or `teacher_logits`.
        needs_source_statistics: Whether `batch_norm="auto"` means "source".
        max_position_count: The pixels or tokens of each domain that `compute` receives as
            samples, if the task has a label for each.
        detaches_features: Whether the gradient of a target pass should reach only the head.
        transforms_loss: Whether `transform_loss` is called.
    """

    tasks: Collection[str] = tuple(TASKS)
    needs_target = True
    needs_target_gradient = True
    needs_augmented_view = False
    needs_teacher = False
    needs_source_statistics = False
    max_position_count = 1024
    detaches_features = False
    transforms_loss = False

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = validation.validate_non_negative("weight", weight)
        self.metrics: dict[str, Tensor] = {}

    @property
    def is_active(self) -> bool:
        """Whether the regularizer has any effect."""
        return self.weight > 0

    @property
    def is_negligible(self) -> bool:
        """Whether the weight is so small that batch norm should behave as without the term."""
        return self.weight < NEGLIGIBLE_WEIGHT

    @property
    def needs_heads(self) -> bool:
        """Whether `attach` has to find the model's heads."""
        return self.needs_target

    def build(self, model: ModelInfo) -> None:
        """Create the parameters whose sizes depend on the model. `attach` calls this.

        Args:
            model: The model's description.

        Raises:
            ValueError: If the regularizer does not support this model.
        """

    def set_task(self, task: Task) -> None:
        """Prepare for the task, before the first target pass for which it is known.

        Args:
            task: Its `name` is one of `tasks`.

        Raises:
            ValueError: If the regularizer does not support this kind of that task.
        """

    def start(self) -> None:
        """Read the model state that may have changed between `attach` and the first step."""

    def after_step(self) -> None:
        """Update state after each optimizer step."""

    def validate_ddp(self, ddp: DistributedDataParallel) -> None:
        """Check the options of the model's DDP wrapper.

        Args:
            ddp: The wrapper.

        Raises:
            RuntimeError: If the regularizer does not support them.
        """

    def draw_latent(self, head_index: int, features: Tensor, logits: Tensor) -> Gaussian | None:
        """Return a Gaussian whose sample replaces a head's logits in training mode.

        Args:
            head_index: The index in `ModelInfo.heads`.
            features: `(batch_size, in_features)`, that head's input.
            logits: `(batch_size, num_classes)`, its output.

        Returns:
            Three tensors shaped like `logits`, or None to leave the logits unchanged.
        """
        return None

    def compute(self, batch: Representations) -> Term:
        """Compute the term.

        Args:
            batch: The step's representations.

        Returns:
            The weighted scalar loss, and its unweighted components by name.
        """
        raise NotImplementedError

    def needs_replay(self, step: int) -> bool:
        """Return whether `transform_loss` runs the model again.

        Args:
            step: Optimizer steps taken.

        Returns:
            Whether `LossContext.replays` is needed at that step.
        """
        return False

    def transform_loss(self, loss: Tensor, context: LossContext) -> Tensor:
        """Transform the whole objective.

        Args:
            loss: The task loss plus all terms, a scalar.
            context: The model and the step.

        Returns:
            The new scalar objective.
        """
        return loss

    def forward(self, batch: Representations) -> Tensor:
        """Compute the term and update `metrics`.

        Args:
            batch: The step's representations.

        Returns:
            The weighted scalar loss.

        Raises:
            TypeError: If `batch` is not a `Representations`.
            ValueError: If it lacks a field that the method needs.
        """
        if not isinstance(batch, Representations):
            raise TypeError(f"Expected a Representations, got {validation.describe_value(batch)}.")
        if not self.is_active:
            self.metrics = {}
            return torch.zeros(())
        loss, metrics = self.compute(batch)
        self.metrics = {name: value.detach() for name, value in metrics.items()}
        return loss

    def extra_repr(self) -> str:
        return f"weight={self.weight}"
