"""Count optimizer steps, and check that they alternate with calls of `uda(loss)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch_compat import foreach_norm, get_step_pre_hooks
from ..data.random_state import is_capturing_graph
from ..models.unwrapping import get_local_tensor

# Sharpness-aware minimization changes the weights between the two losses of one step.
_FIRST_CHECKED_LOSS_COUNT = 4


def is_monitored(optimizer: Optimizer) -> bool:
    """Return whether an adapter is attached to `optimizer`."""
    owners = [getattr(hook, "__self__", None) for hook in get_step_pre_hooks(optimizer)]
    return any(isinstance(owner, StepMonitor) for owner in owners)


class StepMonitor:
    """Raises on a step without a loss, and on training by another optimizer.

    Args:
        model: The attached model.
        optimizer: The attached optimizer.
        on_step: Called after each step with GradScaler's overflow flag, if there is one.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, on_step: Callable[[Tensor | None], None]
    ) -> None:
        self.is_paused = False
        self._model, self._on_step = model, on_step
        self._is_in_closure_step = False
        self.reset()
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def reset(self) -> None:
        self._pending_loss_count = 0
        self._weight_norms: Tensor | None = None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def record_loss(self, device: torch.device) -> None:
        """Count a loss. Whenever the count since the last step doubles, compare the weights."""
        self._pending_loss_count = count = self._pending_loss_count + 1
        if count < _FIRST_CHECKED_LOSS_COUNT or count.bit_count() > 1:
            return
        # L-BFGS changes the weights between the calls of its closure.
        if self._is_in_closure_step or is_capturing_graph(device):
            return
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        local_norms = foreach_norm([get_local_tensor(weight.detach()) for weight in weights])
        norms = torch.stack([norm.to(device) for norm in local_norms]).nan_to_num()
        previous_norms, self._weight_norms = self._weight_norms, norms
        if previous_norms is None or previous_norms.shape != norms.shape:
            return
        # One tensor may change in the forward pass, as in Embedding(max_norm=...).
        if (previous_norms != norms).sum() >= min(2, len(norms)):
            raise RuntimeError(
                f"The model's weights changed during {count} calls of uda(loss), but the attached "
                "optimizer took no step, so the regularizers and their schedules are not trained. "
                "After creating a new optimizer, call uda.detach() and attach that one."
            )

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_in_closure_step = any(map(callable, (*args[1:], *kwargs.values())))
        if not (self.is_paused or self._pending_loss_count or self._is_in_closure_step):
            raise _create_missing_loss_error()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        had_closure, self._is_in_closure_step = self._is_in_closure_step, False
        self._weight_norms = None
        if self.is_paused:
            return
        if self._pending_loss_count:
            self.reset()
            # GradScaler calls a fused optimizer even on an overflow, and sets this attribute.
            self._on_step(getattr(optimizer, "found_inf", None))
        elif had_closure and any(weight.grad is not None for weight in self._model.parameters()):
            raise _create_missing_loss_error()


def _create_missing_loss_error() -> RuntimeError:
    return RuntimeError(
        "The optimizer took a step, but no loss went through uda(loss) since the last one. Write "
        "loss = uda(loss) before loss.backward(), with the model in training mode (model.train()), "
        "or take this step inside `with uda.paused():`."
    )
