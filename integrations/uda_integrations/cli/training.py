"""The Lightning module of `uda fit`, and the callback that scores, saves and shows its progress."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from tqdm import tqdm

from uda_regularizers.models.heads import find_heads

from .files import TEMPORARY_PREFIX
from .output import Settings

_HEAD_RATE_FACTOR, _WARM_UP_FRACTION, _WEIGHT_DECAY = 10, 0.1, 0.01

type Evaluation = dict[str, Any]


class Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = model.train(), settings

    def on_train_batch_start(self, *_: Any) -> None:
        # A checkpoint then needs no random state.
        torch.manual_seed(hash((self.settings.seed, self.global_step, self.global_rank)) % 2**32)

    def training_step(self, batch: tuple[Tensor, ...]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        rate, steps = self.settings.learning_rate, self.settings.steps
        head = dict.fromkeys(nn.ModuleList(find_heads(self.model)).parameters())
        groups: Any = [
            {"params": [value for value in self.model.parameters() if value not in head]},
            {"params": list(head), "lr": _HEAD_RATE_FACTOR * rate},
        ]
        optimizer = create_optimizer_v2(groups, "adamw", rate, _WEIGHT_DECAY)

        def compute_rate_factor(step: int) -> float:
            warm_up = min((step + 1) / (_WARM_UP_FRACTION * steps), 1)
            return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Monitor(Callback):
    """Evaluates before the first step and every `interval` steps, and then saves a checkpoint.

    Attributes:
        history: On rank 0, the step and the result of `evaluate` at each evaluation.
    """

    def __init__(
        self, checkpoint_path: Path, interval: int, evaluate: Callable[[int], Evaluation]
    ) -> None:
        self.history: list[Evaluation] = []
        self._path, self._interval, self._evaluate = checkpoint_path, interval, evaluate
        self._bar: Any = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.history:
            self._record_evaluation(trainer)
        self._bar = tqdm(
            desc="Training",
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            mininterval=1,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._bar.update()
        if trainer.global_step % self._interval and trainer.global_step < trainer.max_steps:
            return
        self._record_evaluation(trainer)
        temporary_path = self._path.with_name(TEMPORARY_PREFIX + self._path.name)
        trainer.save_checkpoint(temporary_path, weights_only=False)
        if trainer.is_global_zero:
            temporary_path.replace(self._path)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def _record_evaluation(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if trainer.is_global_zero:
            self.history.append({"step": step, **self._evaluate(step)})
