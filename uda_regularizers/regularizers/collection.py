"""A container that dispatches to several regularizers."""

from collections.abc import Iterable
from typing import Self

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..latent import Gaussian
from ..models.capture import DrawLatent
from ..representations import Representations
from ..tasks import TASKS, Task
from ..validation import describe_value
from .base import LossContext, ModelInfo, Regularizer, Term


class RegularizerCollection(nn.ModuleList):
    """Merges its regularizers' requirements, and forwards lifecycle calls to the active ones.

    `is_active` is read once, at construction, because only active regularizers are built.
    """

    def __init__(self, regularizers: Iterable[Regularizer] = ()) -> None:
        regularizers = list(regularizers)
        super().__init__(regularizers)
        self._active = [regularizer for regularizer in regularizers if regularizer.is_active]
        self._terms = [regularizer for regularizer in self._active if regularizer.needs_target]
        self._transforms = [
            regularizer for regularizer in self._active if regularizer.transforms_loss
        ]
        self.needs_target = bool(self._terms)
        self.needs_heads = any(regularizer.needs_heads for regularizer in self._active)
        self.needs_teacher = any(term.needs_teacher for term in self._terms)
        self._samplers = [
            term for term in self._terms if type(term).draw_latent is not Regularizer.draw_latent
        ]

    @classmethod
    def from_argument(cls, regularizers: object) -> Self:
        """Validate the `regularizers` argument of `attach`."""
        if not isinstance(regularizers, Iterable):
            raise TypeError(
                f"Expected regularizers to be a list, got {describe_value(regularizers)}. "
                "Write regularizers=[...]."
            )
        regularizers = list(regularizers)
        for item in regularizers:
            if not isinstance(item, Regularizer):
                raise TypeError(f"Expected regularizers such as KLAlignment(0.1), got {item!r}.")
        collection = cls(regularizers)
        if len(collection._transforms) > 1:
            raise ValueError(
                "Expected at most one regularizer that transforms the whole loss, got "
                f"{collection._transforms}."
            )
        return collection

    @property
    def needs_augmented_view(self) -> bool:
        return any(term.needs_augmented_view for term in self._terms)

    @property
    def needs_task(self) -> bool:
        """Whether a regularizer supports only some tasks, or acts differently on each."""
        return any(
            set(term.tasks) != set(TASKS) or type(term).set_task is not Regularizer.set_task
            for term in self._active
        )

    @property
    def needs_target_gradient(self) -> bool:
        return any(term.needs_target_gradient for term in self._terms)

    @property
    def max_position_count(self) -> int:
        return min(term.max_position_count for term in self._terms)

    @property
    def draw_latent(self) -> DrawLatent | None:
        """The function that samples a head's logits, or None if no regularizer does."""
        return self._draw_latent if self._samplers else None

    @property
    def detaches_features(self) -> bool:
        return all(term.detaches_features for term in self._terms)

    @property
    def prefers_source_statistics(self) -> bool:
        """Whether any term has `needs_source_statistics`, or every term `is_negligible`."""
        return any(term.needs_source_statistics for term in self._terms) or all(
            term.is_negligible for term in self._terms
        )

    def build(self, model: ModelInfo) -> None:
        for regularizer in self._active:
            regularizer.build(model)

    def start(self) -> None:
        for regularizer in self._active:
            regularizer.start()

    def after_step(self) -> None:
        for regularizer in self._active:
            regularizer.after_step()

    def validate_ddp(self, ddp: DistributedDataParallel) -> None:
        for regularizer in self._active:
            regularizer.validate_ddp(ddp)

    def set_task(self, task: Task) -> None:
        """Pass `task` to the regularizers, or raise a `ValueError` if one does not support it."""
        for regularizer in self._active:
            if task.name not in regularizer.tasks:
                raise ValueError(
                    f"{type(regularizer).__name__} supports the tasks {list(regularizer.tasks)} "
                    f"on this model, got task={task.name!r}, whose outputs are {task.outputs}. "
                    "Remove regularizers= for the default, which supports every task."
                )
        for regularizer in self._active:
            regularizer.set_task(task)

    def _draw_latent(self, head_index: int, features: Tensor, logits: Tensor) -> Gaussian | None:
        latents = (term.draw_latent(head_index, features, logits) for term in self._samplers)
        return next(filter(None, latents), None)

    def add_terms(self, loss: Tensor, batch: Representations, scale: float = 1.0) -> Term:
        """Return `loss` plus `scale` times each term, and the terms' metrics."""
        metrics: dict[str, Tensor] = {}
        for index, term in enumerate(self._terms):
            loss = loss.add(term(batch), alpha=scale)
            for name, value in term.metrics.items():
                metrics[f"{name}_{index}" if name in metrics else name] = value
        return loss, metrics

    def needs_replay(self, step: int) -> bool:
        return any(regularizer.needs_replay(step) for regularizer in self._transforms)

    def transform_loss(self, loss: Tensor, context: LossContext) -> Term:
        """Return the transformed `loss`, and the metrics of the regularizer that transformed it."""
        metrics: dict[str, Tensor] = {}
        for regularizer in self._transforms:
            loss = regularizer.transform_loss(loss, context)
            metrics |= regularizer.metrics
        return loss, metrics
