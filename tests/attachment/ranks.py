"""The script that `test_parallel.py` runs on two ranks. Rank 0 prints the results as JSON."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import uda_regularizers as udar
from tests.harness import (
    RECIPES,
    RecipeAfterWarmUp,
    create_batch,
    create_group_norm,
    create_network,
    create_target_batches,
    mirror_images,
)
from tests.helpers import create_noise, flatten_tensors, measure_error
from tests.tasks import problems
from uda_regularizers.models.unwrapping import gather_full_tensor

TASK_MODES = ("ddp", "static_graph", "fsdp")
MODES = ("attach_then_wrap", "wrap_then_attach", "no_sync", "fsdp", "joint")
CASES = {**RECIPES, "several_sources": lambda: [
    udar.InformationDiscriminator(0.5, num_sources=3), udar.SpectralPenalty(0.01)
]}  # fmt: skip


def train_parameters(recipe, mode, is_parallel, **ddp_options):
    """Return the parameters after three steps. In the last, the ranks' batch sizes differ."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = wrapped_model = create_network(create_group_norm).double()
    if is_parallel and mode == "fsdp":
        fully_shard(model[0])
        fully_shard(model)
    if is_parallel and mode == "wrap_then_attach":
        wrapped_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    torch.manual_seed(rank if is_parallel else 0)
    uda = udar.attach(
        wrapped_model,
        optimizer,
        regularizers=CASES[recipe](),
        total_steps=4,
        augment=mirror_images,
        forward="joint" if mode == "joint" else "auto",
    )
    if is_parallel and mode in ("attach_then_wrap", "no_sync", "joint"):
        wrapped_model = DistributedDataParallel(model, **ddp_options)

    def select_local_samples(samples, step):
        split_index = len(samples) // 2 if step < 2 else 5
        return (
            (samples[split_index:] if rank else samples[:split_index]) if is_parallel else samples
        )

    for step in range(3):
        optimizer.zero_grad()
        for microbatch_index in range(2 if mode == "no_sync" else 1):
            images, labels = (
                select_local_samples(tensor, step)
                for tensor in create_batch(step + 10 * microbatch_index)
            )
            domains = (
                select_local_samples(torch.arange(24) // 8, step)
                if recipe == "several_sources"
                else None
            )
            uda.feed(select_local_samples(create_target_batches()[step], step) + microbatch_index)
            skips_sync = is_parallel and mode == "no_sync" and microbatch_index == 0
            with wrapped_model.no_sync() if skips_sync else contextlib.nullcontext():
                uda(F.cross_entropy(wrapped_model(images.double()), labels), domains).backward()
        optimizer.step()
    parameters = nn.ModuleList([model, uda]).parameters()
    return flatten_tensors(map(gather_full_tensor, parameters))


def measure_parallel_error(recipe, mode, **ddp_options):
    """Return the ranks' maximum error relative to a single process, or the exception message."""
    try:
        parameters = train_parameters(recipe, mode, True, **ddp_options)
    except (ValueError, RuntimeError) as error:
        return str(error)
    max_error = torch.tensor(measure_error(parameters, train_parameters(recipe, mode, False)))
    dist.all_reduce(max_error, dist.ReduceOp.MAX)
    return max_error.item()


def measure_task_error(task, mode):
    """Like `measure_parallel_error`, for the default after its warm-up, on uneven batches."""

    def train(is_parallel):
        torch.manual_seed(0)
        model = problems.create_model(task).double()
        if task == "segmentation":
            model[1] = nn.Identity()
        wrapped_model = model
        if is_parallel and mode == "fsdp":
            fully_shard(model)
        elif is_parallel:
            wrapped_model = DistributedDataParallel(model, static_graph=mode == "static_graph")
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        options = {"regularizers": [RecipeAfterWarmUp()], "augment": lambda inputs: 0.9 * inputs}
        uda = udar.attach(wrapped_model, optimizer, **options)
        window = (slice(5), slice(5, None))[dist.get_rank()] if is_parallel else slice(None)
        for step in range(40):
            inputs, labels = (x[window] for x in problems.create_batch(task, step))
            labels = labels.double() if labels.is_floating_point() else labels % 3
            uda.feed(inputs + 1)
            optimizer.zero_grad()
            uda(problems.compute_loss(task, wrapped_model(inputs.double()), labels)).backward()
            optimizer.step()
        return flatten_tensors(map(gather_full_tensor, model.parameters()))

    return measure_error(train(True), train(False))


def measure_lightning_rank_difference():
    from tests.integrations.test_lightning import fit_module

    trainer, callback = fit_module(strategy="ddp", devices=2)
    parameters = flatten_tensors(
        [*trainer.lightning_module.parameters(), *callback.uda.parameters()]
    )
    rank_parameters = [torch.empty_like(parameters) for _ in range(2)]
    dist.all_gather(rank_parameters, parameters)
    return measure_error(*rank_parameters)


def resume_sharded_lightning(directory):
    """Return a resumed FSDP2 run's step, and its error relative to an uninterrupted run."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.integrations.test_lightning import ModuleWithoutForward, fit_module

    class ShardedModule(ModuleWithoutForward):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def fit_sharded(**options):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        return fit_module("first_order", ShardedModule, **options)

    fit_sharded()[0].save_checkpoint(directory / "sharded.ckpt")
    resumed = fit_sharded(checkpoint_path=directory / "sharded.ckpt", max_epochs=2)[1].uda
    expected = fit_sharded(max_epochs=2)[1].uda
    return int(resumed.step), measure_error(resumed.parameters(), expected.parameters())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.randn_like = create_noise
    results = {
        f"{recipe} {mode}": measure_parallel_error(recipe, mode)
        for recipe in CASES
        for mode in MODES
    }
    results |= {
        f"{task} {mode}": measure_task_error(task, mode)
        for task in problems.TASK_NAMES
        for mode in TASK_MODES
    }
    measure_with_ddp_options = functools.partial(measure_parallel_error, mode="attach_then_wrap")
    results["static_graph"] = measure_with_ddp_options("GradientPenalty", static_graph=True)
    results["static_graph_with_task_inference"] = measure_with_ddp_options(
        "Recommended", static_graph=True
    )
    results["find_unused"] = measure_with_ddp_options("all_exact", find_unused_parameters=True)
    results["lightning"] = measure_lightning_rank_difference()
    results["lightning_fsdp_resume"] = resume_sharded_lightning(Path(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
