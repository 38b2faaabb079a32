"""`attach`: validates all arguments before it modifies the model or the optimizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import validation
from ..data.augmentation import Augment, perturb_batch
from ..data.random_state import isolate_random_state
from ..data.target_stream import TargetStream
from ..latent import GaussianLatent
from ..models import unwrapping
from ..models.batch_norm import BATCH_NORM_MODES, find_batch_norms
from ..models.heads import HeadSpec, find_heads
from ..models.hooks import has_hooks
from ..models.teacher import DEFAULT_DECAY
from ..regularizers import ModelInfo, Recommended, Regularizer
from ..regularizers.collection import RegularizerCollection
from ..tasks.task import SIGMOID_SEGMENTATION, get_task, validate_output_count
from .adapter import Adapter
from .optimizer import find_anchor, unwrap_optimizer, validate_parameter_shapes
from .options import AttachOptions
from .step_monitor import is_monitored


def attach(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    target: Iterable[Any] | None = None,
    regularizers: Sequence[Regularizer] | None = None,
    total_steps: int | None = None,
    head: HeadSpec | None = None,
    task: str | None = None,
    augment: Augment | None = perturb_batch,
    forward: str = "auto",
    batch_norm: str = "auto",
    teacher_decay: float = DEFAULT_DECAY,
    target_transform: Callable[[Any], Any] | None = None,
    rebatch: bool = True,
    check_range: bool = True,
    process_group: Any = None,
) -> Adapter:
    """Adapt `model` to `target`. Then write `loss = uda(loss)` in the training loop.

    Args:
        model: A model, bare or inside `DistributedDataParallel` or `torch.compile`.
        optimizer: The optimizer of the head. It also trains the regularizers' parameters.
        target: A re-iterable of unlabelled batches, `(batch_size, ...)`: a tensor; a tuple or list
            that starts with the model's positional inputs; or a mapping with its keywords. Without
            it, call `uda.feed(batch)` before each forward pass.
        regularizers: None means the recommended recipe.
        total_steps: Optimizer steps in the run, for ramps and decays.
        head: The classifier module or its dotted name, or a list of them. None detects it.
        task: "multiclass", "binary", "multilabel", "regression" or "segmentation". None infers it
            at the first step, and raises an error there if that is uncertain and it matters.
        augment: Maps a target batch to a perturbed view, for the regularizers that need one.
        forward: "separate" and "auto" run the target in a separate forward pass. "joint"
            appends the target to the source batch, as some papers do.
        batch_norm: The statistics of a separate target pass. "source": the running statistics,
            which only the source updates. "target": the batch statistics, and both domains update
            the running statistics. "auto": the regularizers choose.
        teacher_decay: The decay of the EMA teacher, for the regularizers that need one.
        target_transform: Applied to each batch of `target`, such as on-device normalization.
        rebatch: Iterate a copy of a target `DataLoader` that is shuffled if the loader is not, and
            that has the source's batch size if the loader's is below both that and 16. Other
            targets get the same from a bounded shuffle buffer.
        check_range: Reject a first batch whose domains differ in scale as much as 0-1 and 0-255.
        process_group: The data-parallel group, for loops that average gradients manually.
            Under DDP and FSDP2 it is detected.

    Returns:
        The adapter. A rejected call leaves the model and the optimizer unchanged.

    Raises:
        TypeError: If an argument has the wrong type, or the model's wrapper is not supported.
        ValueError: If no head is found, or a regularizer does not support the model or the task.
        RuntimeError: If the model or the optimizer is already attached.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> uda = attach(model, optimizer, target=[torch.randn(16, 4)])
    >>> loss = nn.functional.cross_entropy(model(torch.randn(16, 4)), torch.arange(16) % 3)
    >>> uda(loss).backward()
    >>> optimizer.step()
    """
    wrapper, model = model, unwrapping.unwrap_model(model)
    unwrapping.reject_flattened_parameters(*model.modules())
    optimizer = unwrap_optimizer(optimizer)
    if has_hooks(model) or is_monitored(optimizer):
        name = "model" if has_hooks(model) else "optimizer"
        raise RuntimeError(f"This {name} is attached already. Call uda.detach() first.")
    stream = TargetStream(target, target_transform, rebatch)
    if total_steps is not None:
        total_steps = validation.validate_count("total_steps", total_steps)
    validation.validate_choice("forward", forward, ("auto", "separate", "joint"))
    validation.validate_choice("batch_norm", batch_norm, BATCH_NORM_MODES)
    if validation.validate_non_negative("teacher_decay", teacher_decay) >= 1:
        raise ValueError(f"Expected teacher_decay to be below 1, got {teacher_decay}.")
    collection = RegularizerCollection.from_argument(
        [Recommended()] if regularizers is None else regularizers
    )
    if (augment is not None or collection.needs_augmented_view) and not callable(augment):
        raise TypeError(
            f"Expected augment to be a function of a batch, got {augment!r}. None is valid only "
            "if no regularizer needs an augmented view."
        )
    known_task = None if task is None else get_task(task)

    heads = find_heads(model, head) if head is not None or collection.needs_heads else []
    head_parameters = [parameter for layer in heads for parameter in layer.parameters()]
    anchor = find_anchor(optimizer, head_parameters + list(model.parameters())[::-1])
    is_joint = forward == "joint" and collection.needs_target
    info = ModelInfo(
        heads,
        has_latent=any(isinstance(module, GaussianLatent) for module in model.modules()),
        shares_batch_statistics=is_joint and bool(find_batch_norms(model)),
        is_sharded=unwrapping.is_sharded(model),
    )
    with isolate_random_state(torch.device("cpu")):
        collection.build(info)
    if known_task is not None:
        if heads:
            validate_output_count(known_task, info.num_classes)
        if known_task.name == "segmentation" and heads and info.num_classes == 1:
            known_task = SIGMOID_SEGMENTATION
        collection.set_task(known_task)
    validate_parameter_shapes(optimizer, dict(collection.named_parameters(prefix="regularizers")))
    options = AttachOptions(
        model=model,
        local_module=unwrapping.get_local_module(wrapper),
        optimizer=optimizer,
        anchor=anchor,
        heads=heads,
        is_head_detected=head is None,
        is_joint=is_joint,
        regularizers=collection,
        target=stream,
        total_steps=total_steps,
        task=known_task,
        augment=augment,
        batch_norm=batch_norm,
        teacher_decay=teacher_decay,
        check_range=check_range,
        process_group=process_group,
    )
    return Adapter(options)
