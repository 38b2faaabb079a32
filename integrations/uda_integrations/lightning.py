"""A Lightning callback that applies `uda(loss)` to the result of `training_step`."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

import uda_regularizers as udar
from uda_regularizers._torch_compat import share_module_contents

from .lightning_transfer import TargetTransfer
from .scoring import SCORE_KEY, compute_score


class Adaptation(Callback):
    """Adapts to `target` during `fit`, logs `uda/<metric>`, and keeps its state in checkpoints.

    After each validation epoch it logs the label-free `uda/score`, with the first validation loader
    as the source.

    The adapter is suspended between training batches, so that strategies, tuners and other
    callbacks see only the module's parameters in the optimizer.

    Args:
        target: Unlabelled batches, as for `attach`. Lightning does not shard this loader.
        regularizers: None means the recommended recipe.
        model: The name of the attribute that `training_step` calls on the inputs. By default that
            is the module's `forward`, or without one its only child that has parameters.
        domains: From a training batch to `(batch_size,)` source indices, for several sources.
        **options: Passed to `attach`. `total_steps` is the trainer's estimate by default.

    Raises:
        ValueError: In `fit`, with manual optimization, several optimizers, DeepSpeed or FSDP1.

    Attributes:
        uda: The adapter, from the start of `fit`.
    """

    def __init__(
        self,
        target: Iterable[Any] | None = None,
        regularizers: Sequence[udar.Regularizer] | None = None,
        *,
        model: str | None = None,
        domains: Callable[[Any], Tensor] | None = None,
        **options: Any,
    ) -> None:
        self.uda: udar.Adapter | None = None
        self._options: dict[str, Any] = {"target": target, **options}
        self._regularizers, self._initial_regularizers = regularizers, copy.deepcopy(regularizers)
        self._model_name, self._get_domains = model, domains
        self._pending_state: dict[str, Any] = {}
        self._module: weakref.ref[LightningModule] | None = None
        self._forward: _ForwardModule | None = None
        self._transfer: TargetTransfer | None = None
        self._batch_scope = contextlib.ExitStack()
        self._is_fitting = False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise ValueError(
                f"Adaptation does not support {type(trainer.strategy).__name__}, which flattens "
                "the parameters. Use strategy='ddp', or ModelParallelStrategy with fully_shard."
            )
        # Lightning restores a checkpoint after this hook.
        if self._module is not None and self._module() is not module:
            self._regularizers = copy.deepcopy(self._initial_regularizers)
            self._pending_state, self._forward, self._module = {}, None, None

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization or len(trainer.optimizers) != 1:
            raise ValueError(
                "Expected automatic optimization with one optimizer. Otherwise call "
                "uda_regularizers.attach in on_fit_start, and uda(loss) in training_step."
            )
        options = dict(self._options)
        step_count = options.get("total_steps") or trainer.estimated_stepping_batches
        options["total_steps"] = int(step_count) if 0 < step_count < math.inf else None
        self._transfer = TargetTransfer(trainer)
        options.setdefault("target_transform", self._transfer)
        model, optimizer = self._find_model(module), trainer.optimizers[0]
        self.uda = udar.attach(model, optimizer, regularizers=self._regularizers, **options)
        self.uda.set_suspended(True)
        self._module, self._is_fitting = weakref.ref(module), True
        if self._pending_state:
            self.uda.load_state_dict(self._pending_state)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, _: int
    ) -> None:
        # No Lightning hook can change the loss, so `training_step` is wrapped for this batch.
        step, uda, forward = module.training_step, self.uda, self._forward
        assert uda is not None
        uda.set_suspended(False)
        self._batch_scope.callback(uda.set_suspended, True)

        # Lightning reads the signature through one `__wrapped__`, and a compiled step has its own.
        @functools.wraps(inspect.unwrap(step))
        def training_step(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as step_scope:
                if forward is not None:
                    forward.was_called = False
                    step_scope.enter_context(_replace_method(module, "forward", forward.__call__))
                output = step(*args, **kwargs)
            if output is None:
                return None
            if forward is not None and not forward.was_called:
                raise RuntimeError(
                    "Expected training_step to call self(x), but it did not. If it calls "
                    "self.model(x), write Adaptation(..., model='model')."
                )
            domains = None if self._get_domains is None else self._get_domains(batch)
            if isinstance(output, Mapping):
                return {**output, "loss": uda(output["loss"], domains)}
            return uda(output, domains)

        self._batch_scope.enter_context(_replace_method(module, "training_step", training_step))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._batch_scope.close()
        if self.uda is not None and trainer._logger_connector.should_update_logs:
            module.log_dict({f"uda/{name}": value for name, value in self.uda.metrics.items()})

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # A module can end the epoch from its on_train_batch_start, which skips on_train_batch_end.
        self._batch_scope.close()

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.uda is None or not (self._is_fitting and self.uda.can_diagnose):
            return
        loader = CombinedLoader(trainer.val_dataloaders).flattened[0]
        limit = trainer.num_val_batches[0]
        is_limited = limit < operator.length_hint(loader, sys.maxsize)
        score = compute_score(
            self.uda, itertools.islice(loader, int(limit)) if is_limited else loader
        )
        module.log(SCORE_KEY, score, sync_dist=True)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._transfer is not None:
            self._transfer.remove()
        if self.uda is not None and self._is_fitting:
            self._batch_scope.close()
            self.uda.detach()
            self._pending_state, self._is_fitting = self.uda.state_dict(), False

    def on_exception(self, trainer: Trainer, module: LightningModule, _: BaseException) -> None:
        self.on_fit_end(trainer, module)

    def state_dict(self) -> dict[str, Any]:
        if self.uda is not None and self._is_fitting:
            return self.uda.state_dict()
        return self._pending_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Sharding strategies and the learning-rate finder restore after on_fit_start.
        if self.uda is not None and self._is_fitting:
            self.uda.load_state_dict(state_dict)
        else:
            self._pending_state = state_dict

    def _find_model(self, module: LightningModule) -> nn.Module:
        if self._model_name is not None:
            return module.get_submodule(self._model_name)
        if is_overridden("forward", module):
            self._forward = _ForwardModule(module)
            return self._forward
        children = {
            name: child for name, child in module.named_children() if list(child.parameters())
        }
        if len(children) != 1:
            raise ValueError(
                f"Expected a forward method or one child with parameters, got {list(children)}. "
                "Name the classifier: Adaptation(..., model='name')."
            )
        return children.popitem()[1]


class _ForwardModule(nn.Module):
    """The module's `forward` as a model. Under DDP, its `__call__` runs `training_step`."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        share_module_contents(self, module)
        self.was_called = False
        original_forward = module.forward

        # `wraps` keeps the signature, which names the inputs of a target batch.
        @functools.wraps(original_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            self.was_called = True
            return original_forward(*args, **kwargs)

        self.forward = forward


@contextlib.contextmanager
def _replace_method(module: LightningModule, name: str, method: Any) -> Iterator[None]:
    """A compiled module already has instance attributes for its methods, which are restored."""
    attributes = vars(module)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)
