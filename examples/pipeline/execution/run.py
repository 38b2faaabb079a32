"""Executing one run, from step 0 or from its last checkpoint, and saving its result."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..data.tasks import load_task
from .cuda_graph import CudaGraphStep
from .run_directory import Evaluation, Result, RunDirectory
from .trainer import Trainer

# Without this limit, checkpoint writes would dominate epochs that take a few milliseconds.
_MIN_SECONDS_BETWEEN_CHECKPOINTS = 2.0


def restore_trainer(run_directory: RunDirectory, data_root: Path) -> Trainer:
    """Return a CPU trainer with the model weights of the run's last checkpoint."""
    state = run_directory.load_checkpoint()
    if state is None:
        raise ValueError(f"Expected a checkpoint in {run_directory.path}, found none.")
    settings = run_directory.settings
    trainer = Trainer(settings, load_task(settings, data_root), torch.device("cpu"))
    trainer.model.load_state_dict(state["model"])
    return trainer


def iterate_steps(
    run_directory: RunDirectory,
    data_root: Path,
    device: torch.device,
    compile_step: bool = False,
    show_progress: bool = True,
) -> Iterator[int]:
    """Train, and yield the index of each finished step so that runs can be interleaved."""
    settings = run_directory.settings
    trainer = Trainer(settings, load_task(settings, data_root), device)
    rank = dist.get_rank() if dist.is_initialized() else 0
    start_step, total_seconds = 0, 0.0
    history: list[Evaluation] = []
    if (state := run_directory.load_checkpoint()) is not None:
        trainer.load_state_dict(state)
        start_step, total_seconds, history = state["step"], state["seconds"], state["history"]
    run_step: Callable[[], None] = trainer.run_step
    is_capturable = settings.penalty_method == "exact" and not settings.target_stream
    if device.type == "cuda" and not dist.is_initialized() and is_capturable:
        run_step = CudaGraphStep(trainer, compile_step)

    total_steps, evaluation_count = trainer.total_steps, settings.evaluations
    evaluation_steps = {
        total_steps * index // evaluation_count for index in range(1, evaluation_count + 1)
    }
    last_save_time = time.perf_counter()
    disable_progress = None if show_progress and rank == 0 else True
    for step in tqdm(
        range(start_step, total_steps),
        run_directory.path.name,
        total_steps,
        False,
        initial=start_step,
        disable=disable_progress,
    ):
        epoch, step_in_epoch = divmod(step, trainer.steps_per_epoch)
        if step_in_epoch == 0:
            # Reseed in each epoch, so that a checkpoint needs no RNG state.
            torch.manual_seed(hash((settings.seed, epoch, rank)) % 2**32)
        trainer.set_learning_rate(step)
        run_step()
        yield step
        if step + 1 in evaluation_steps:
            history.append({"step": step + 1, **trainer.evaluate_model()})
        elapsed = time.perf_counter() - last_save_time
        is_checkpoint_due = (
            step_in_epoch + 1 == trainer.steps_per_epoch
            and elapsed > _MIN_SECONDS_BETWEEN_CHECKPOINTS
        )
        if rank == 0 and (is_checkpoint_due or step + 1 == total_steps):
            total_seconds, last_save_time = total_seconds + elapsed, last_save_time + elapsed
            progress = {"step": step + 1, "seconds": total_seconds, "history": history}
            run_directory.save_checkpoint(trainer.state_dict() | progress)

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if rank == 0:
        run_directory.save_result(Result(settings, history, total_seconds, device_name))
