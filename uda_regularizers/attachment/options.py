"""The validated arguments of `attach`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.augmentation import Augment
from ..data.target_stream import TargetStream
from ..models.heads import Head
from ..regularizers.collection import RegularizerCollection
from ..tasks import Task


@dataclass(frozen=True, kw_only=True)
class AttachOptions:
    """The configuration of `Adapter`. Unlisted fields are `attach` arguments of the same name.

    Attributes:
        model: The user's module, unwrapped.
        local_module: `model`, or its `torch.compile` wrapper.
        anchor: The parameter whose optimizer group, device and dtype the regularizers use.
        heads: The layers that produce the logits, if a regularizer needs them.
        is_head_detected: Whether `heads` were detected, as opposed to passed as `head=`.
        is_joint: Whether `forward="joint"`.
    """

    model: nn.Module
    local_module: nn.Module
    optimizer: Optimizer
    anchor: Tensor
    heads: list[Head]
    is_head_detected: bool
    is_joint: bool
    regularizers: RegularizerCollection
    target: TargetStream
    total_steps: int | None
    task: Task | None
    augment: Augment | None
    batch_norm: str
    teacher_decay: float
    check_range: bool
    process_group: Any
