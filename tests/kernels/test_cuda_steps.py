"""End-to-end training steps on a GPU."""

import pytest
import torch
import torch.nn.functional as F

import uda_regularizers as udar
from tests.harness import RECIPES, Run, create_batch, create_target_batches, parametrize_recipes
from tests.helpers import measure_error

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _fix_noise_and_disable_tf32(fixed_noise):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def create_step_function(run, domains=None):
    images, labels = (tensor.cuda() for tensor in create_batch(0))
    target = create_target_batches()[0].cuda()

    def step():
        run.uda.feed(target)
        loss = run.uda(F.cross_entropy(run.model(images), labels), domains)
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()

    return step


@parametrize_recipes
def test_gpu_weights_match_cpu(recipe):
    cpu_run = Run(recipe).train_steps(3)
    gpu_run = Run(recipe)
    gpu_run.model.cuda()
    assert measure_error(gpu_run.train_steps(3).copy_parameters(), cpu_run.copy_parameters()) < 1e-4


@pytest.mark.parametrize(
    "recipe", [*(name for name in RECIPES if name != "Recommended"), "multi_source"]
)
def test_steady_state_step_has_no_host_sync_and_matches_cuda_graph(recipe):
    """The recipe's warm-up is no steady state; `recipe_full` and `recipe_head_only` are."""
    is_multi_source = recipe == "multi_source"
    domains = torch.arange(24, device="cuda") % 3 if is_multi_source else None

    def create_run():
        mian_regularizers = [
            udar.InformationDiscriminator(0.5, num_sources=3),
            udar.SpectralPenalty(0.01),
        ]
        run = Run(mian_regularizers if is_multi_source else recipe, device_or_dtype="cuda")
        return run, create_step_function(run, domains)

    eager, step = create_run()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(6):
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graphed, step = create_run()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(5):
        graph.replay()
    assert graphed.uda.step == 7
    assert measure_error(graphed.copy_parameters(), eager.copy_parameters()) < 1e-5


@pytest.mark.parametrize("recipe", ["all_exact", "all_finite_difference"])
def test_float16_with_fused_optimizer_matches_float32_and_skips_overflow(recipe):
    runs = [
        Run(
            recipe,
            optimizer_factory=lambda p: torch.optim.SGD(p, 0.05, fused=True),
            device_or_dtype="cuda",
        )
        for _ in range(2)
    ]
    run, scaler = runs[0], torch.amp.GradScaler(init_scale=256)
    for seed, factor in ((0, 1), (1, 1), (2, torch.inf)):
        with torch.autocast("cuda", torch.float16):
            loss = run.uda(run.compute_task_loss(seed) * factor)
        run.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(run.optimizer)
        scaler.update()
    assert run.uda.step == 2
    assert measure_error(run.copy_parameters(), runs[1].train_steps(2).copy_parameters()) < 1e-2
