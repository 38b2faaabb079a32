"""Scheduling runs: across processes, interleaved on one GPU, or data-parallel under `torchrun`."""

import collections
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..settings import Settings
from .run import iterate_steps
from .run_directory import RunDirectory


class ExecutionOptions(NamedTuple):
    """How runs are executed. No option is part of a run's identity."""

    data_root: Path
    runs_root: Path
    worker_count: int = 1
    runs_per_worker: int = 1
    """The number of runs that each worker interleaves on its GPU, one CUDA stream per run."""
    compile_step: bool = False


def launch_runs(cases: Sequence[Settings], options: ExecutionOptions) -> None:
    """Execute the `cases` that have no stored result."""
    directories = [RunDirectory(options.runs_root, settings) for settings in dict.fromkeys(cases)]
    directories = [directory for directory in directories if not directory.is_complete]
    if dist.is_torchelastic_launched():
        return _execute_distributed_runs(directories, options)
    group_size = options.runs_per_worker
    groups = [
        directories[start : start + group_size] for start in range(0, len(directories), group_size)
    ]
    with tqdm(total=len(directories), desc="runs", disable=None) as progress_bar:
        if options.worker_count == 1:
            for group in groups:
                progress_bar.update(_execute_runs(group, options))
            return
        thread_count = max(1, torch.get_num_threads() // options.worker_count)
        context = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(
            options.worker_count, context, torch.set_num_threads, (thread_count,)
        )
        try:
            for future in as_completed(
                executor.submit(_execute_runs, group, options) for group in groups
            ):
                progress_bar.update(future.result())
        finally:
            executor.shutdown(cancel_futures=True)


def _execute_distributed_runs(directories: list[RunDirectory], options: ExecutionOptions) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    for directory in directories:
        collections.deque(
            iterate_steps(directory, options.data_root, device, show_progress=True), maxlen=0
        )
    dist.destroy_process_group()


def _execute_runs(directories: list[RunDirectory], options: ExecutionOptions) -> int:
    """Execute the runs in this process, round-robin on a GPU, and return their count."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    show_progress = options.worker_count == options.runs_per_worker == 1
    runs = [
        iterate_steps(directory, options.data_root, device, options.compile_step, show_progress)
        for directory in directories
    ]
    if device.type == "cpu":
        for run in runs:
            collections.deque(run, maxlen=0)
        return len(directories)
    torch.cuda.init()
    torch.backends.cudnn.benchmark = True
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    queue = collections.deque((run, torch.cuda.Stream(), generator.clone_state()) for run in runs)
    while queue:
        run, stream, generator_state = entry = queue.popleft()
        generator.graphsafe_set_state(generator_state)
        with torch.cuda.stream(stream):
            if next(run, None) is not None:
                queue.append(entry)
    return len(directories)
