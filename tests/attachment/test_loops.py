"""Compatibility of every regularizer with common training-loop features."""

import copy
import functools
import gc

import pytest
import timm.loss
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from timm.data import Mixup
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import uda_regularizers as udar
from tests.harness import (
    CLASS_COUNT,
    FIRST_ORDER_CLASSES,
    RECIPES,
    Run,
    create_batch,
    create_network,
    create_target_batches,
    parametrize_recipes,
)
from tests.helpers import get_gradients, measure_cosine, measure_error

pytestmark = pytest.mark.usefixtures("fixed_noise")


def run_scaled_step(run, scaler, seed, input_scale=1.0, dtype=torch.float16):
    images, labels = create_batch(seed)
    with torch.autocast("cpu", dtype):
        loss = run.uda(F.cross_entropy(run.model(images * input_scale), labels))
    run.optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(run.optimizer)
    scaler.update()


@parametrize_recipes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_grad_scaler_matches_float32(recipe, dtype):
    run, scaler = Run(recipe), torch.amp.GradScaler("cpu", 256.0, enabled=dtype == torch.float16)
    for seed in range(2):
        run_scaled_step(run, scaler, seed, dtype=dtype)
    assert run.uda.step == 2
    actual = get_gradients(run.all_modules)
    expected = get_gradients(Run(recipe).train_steps(2).all_modules)
    assert measure_cosine(actual, expected) > 0.99


@pytest.mark.parametrize("recipe", ["GradientPenalty", "finite_difference"])
def test_gradient_penalty_is_independent_of_loss_scale(recipe):
    penalties = []
    for scale in (1.0, 4096.0):
        run = Run(recipe)
        run_scaled_step(run, torch.amp.GradScaler("cpu", scale), 0)
        penalties.append(run.uda.metrics["gradient_penalty"])
    assert penalties[0] == penalties[1]
    expected = Run(recipe).train_steps(1).uda.metrics["gradient_penalty"]
    assert measure_error(penalties[0], expected) < 0.01


@parametrize_recipes
@pytest.mark.parametrize("fused", [False, True])
def test_non_finite_batch_skips_step_and_preserves_state(recipe, fused):
    create_model = functools.partial(create_network, functools.partial(nn.GroupNorm, 2))
    run = Run(recipe, create_model, lambda parameters: torch.optim.Adam(parameters, fused=fused))
    scaler = torch.amp.GradScaler("cpu", 64.0)
    run_scaled_step(run, scaler, 0)
    previous_state = copy.deepcopy(run.all_modules.state_dict())
    run_scaled_step(run, scaler, 1, input_scale=torch.inf)
    for name, value in run.all_modules.state_dict().items():
        if torch.is_tensor(value) and "float16_scale" not in name:
            assert torch.equal(value, previous_state[name]), name
    run_scaled_step(run, scaler, 2)
    assert run.uda.step == 2
    assert all(tensor.isfinite().all() for tensor in run.copy_state_tensors())


@parametrize_recipes
def test_accumulation_sums_gradients_and_counts_optimizer_steps(recipe):
    run, unaccumulated_run = Run(recipe), Run(recipe)
    microbatch_gradients = []
    for seed in range(3):
        (run.compute_loss(seed) / 3).backward()
        unaccumulated_run.optimizer.zero_grad()
        unaccumulated_run.compute_loss(seed).backward()
        microbatch_gradients.append(get_gradients(unaccumulated_run.all_modules))
    expected = [sum(gradients) / 3 for gradients in zip(*microbatch_gradients, strict=True)]
    assert measure_error(get_gradients(run.all_modules), expected) < 1e-5
    run.optimizer.step()
    assert run.uda.step == 1


@parametrize_recipes
@pytest.mark.parametrize("set_to_none", [True, False])
def test_model_zero_grad_clears_regularizer_gradients(recipe, set_to_none):
    run = Run(recipe)
    for seed in range(3):
        run.model.zero_grad(set_to_none)
        run.compute_loss(seed).backward()
        run.optimizer.step()
    assert measure_error(run.copy_parameters(), Run(recipe).train_steps(3).copy_parameters()) == 0


@parametrize_recipes
def test_gradient_clipping_bounds_the_update_norm(recipe):
    run = Run(recipe, optimizer_factory=lambda parameters: torch.optim.SGD(parameters, lr=1.0))
    initial_parameters = run.copy_parameters()
    run.compute_loss(0).backward()
    nn.utils.clip_grad_norm_([*run.model.parameters(), *run.uda.parameters()], 0.01)
    run.optimizer.step()
    updates = [
        new - old for new, old in zip(run.copy_parameters(), initial_parameters, strict=True)
    ]
    assert nn.utils.get_total_norm(updates).item() == pytest.approx(0.01, rel=1e-3)


@parametrize_recipes
def test_mixup_and_partial_batch_keep_state_finite(recipe):
    run, mixup = Run(recipe), Mixup(num_classes=CLASS_COUNT)
    for batch_size in (24, 2):
        images, soft_labels = mixup(*create_batch(0, batch_size))
        run.uda(timm.loss.SoftTargetCrossEntropy()(run.model(images), soft_labels)).backward()
        run.optimizer.step()
    assert all(tensor.isfinite().all() for tensor in run.copy_state_tensors())


@parametrize_recipes
def test_swa_updates_batch_norm_on_an_unattached_copy(recipe):
    run = Run(recipe).train_steps(1)
    averaged_model = torch.optim.swa_utils.AveragedModel(run.model)
    averaged_model.update_parameters(run.train_steps(1).model)
    torch.optim.swa_utils.update_bn([create_batch(0)], averaged_model)
    expected = run.model[0](create_batch(0)[0]).mean(dim=(0, 2, 3))
    assert measure_error(averaged_model.module[1].running_mean, expected) < 1e-5


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "timm": lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 9),
}


parametrize_penalty_methods = pytest.mark.parametrize(
    "recipe", ["all_exact", "all_finite_difference"]
)


@parametrize_penalty_methods
@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_is_equivalent_before_and_after_attach(name, recipe):
    early_schedulers = []

    def create_scheduled_optimizer(parameters):
        optimizer = torch.optim.SGD(parameters, 0.05, 0.9)
        early_schedulers.append(SCHEDULERS[name](optimizer))
        return optimizer

    early_run, late_run = Run(recipe, optimizer_factory=create_scheduled_optimizer), Run(recipe)
    for run, scheduler in (
        (early_run, early_schedulers[0]),
        (late_run, SCHEDULERS[name](late_run.optimizer)),
    ):
        for step in range(3):
            run.train_steps(1, step)
            scheduler.step(*([step + 1] if name == "timm" else []))
    assert early_run.optimizer.param_groups[0]["lr"] != 0.05
    assert measure_error(early_run.copy_parameters(), late_run.copy_parameters()) == 0


OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in ("Adafactor", "Adagrad", "AdamW", "NAdam", "RMSprop", "Rprop")
} | {
    **{
        f"fused_{name}": functools.partial(getattr(torch.optim, name), fused=True)
        for name in ("Adagrad", "AdamW")
    },
    **{
        f"timm_{name}": functools.partial(timm.optim.create_optimizer_v2, opt=name, lr=1e-3)
        for name in ("adamp", "adan", "lamb", "lars", "lion", "lookahead_adam", "madgrad", "muon")
    },
}


@parametrize_penalty_methods
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_updates_regularizer_parameters(name, recipe):
    run = Run(recipe, optimizer_factory=lambda parameters: OPTIMIZERS[name](list(parameters)))
    initial_parameters = copy.deepcopy(list(run.uda.parameters()))
    assert not any(map(torch.equal, initial_parameters, run.train_steps(7).uda.parameters()))
    assert run.uda.step == 7


def test_closure_optimizer_updates_regularizer_parameters():
    run = Run(
        "first_order",
        optimizer_factory=lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3),
    )

    def closure():
        run.optimizer.zero_grad()
        loss = run.compute_loss(0)
        loss.backward()
        return loss

    initial_parameters = copy.deepcopy(list(run.uda.parameters()))
    run.optimizer.step(closure)
    assert run.uda.step == 1
    assert not any(map(torch.equal, initial_parameters, run.uda.parameters()))


@parametrize_recipes
def test_terms_are_averaged_over_forward_passes(recipe):
    two_call_run, one_call_run = (
        Run(
            recipe,
            target=create_target_batches()[:1],
            device_or_dtype=torch.float64,
            batch_norm="target",
        )
        for _ in range(2)
    )
    task_loss = (two_call_run.compute_task_loss(0) + two_call_run.compute_task_loss(0)) / 2
    two_call_run.uda(task_loss).backward()
    one_call_run.compute_loss(0).backward()
    if recipe in ("NeighbourhoodAgreement", "ViewConsistency", "recipe_full", "recipe_head_only"):
        # The second call queries a memory that contains the first call's samples.
        name = "neighbour_loss" if recipe == "NeighbourhoodAgreement" else "consistency"
        losses = [run.uda.metrics[name] for run in (two_call_run, one_call_run)]
        assert (losses[0] - losses[1]).abs() > 1e-4
    else:
        actual = get_gradients(two_call_run.all_modules)
        expected = get_gradients(one_call_run.all_modules)
        assert measure_error(actual, expected) < 1e-10


@parametrize_recipes
def test_frozen_and_unused_parameters_are_not_updated(recipe):
    def create_partially_frozen_model():
        model = create_network()
        model[:4].requires_grad_(False)
        model.unused = nn.Parameter(torch.ones(2))
        return model

    run, initial_model = Run(recipe, create_partially_frozen_model).train_steps(3), Run([]).model
    assert torch.equal(run.model[0].weight, initial_model[0].weight)
    assert not torch.equal(run.model[4].weight, initial_model[4].weight)
    assert run.model.unused.grad is None


@parametrize_recipes
@pytest.mark.parametrize("output_count", [1, CLASS_COUNT])
def test_regression_has_finite_gradients_or_raises(recipe, output_count):
    def run_step():
        model = nn.Sequential(*create_network()[:-1], nn.Linear(6, output_count))
        run = Run(recipe, lambda: model, task="regression")
        run.uda(F.mse_loss(run.model(create_batch(0)[0]), torch.ones(24, output_count))).backward()
        return run

    if any(
        "regression" not in regularizer.tasks or isinstance(regularizer, udar.KLAlignment)
        for regularizer in RECIPES[recipe]()
    ):
        with pytest.raises(ValueError, match=r"got task='regression'|at least 2 outputs"):
            run_step()
    else:
        assert all(gradient.isfinite().all() for gradient in get_gradients(run_step().all_modules))


class CheckpointedNetwork(nn.Sequential):
    def forward(self, x):
        *layers, head = self
        block = nn.Sequential(*layers[1:])
        return head(checkpoint(block, layers[0](x), use_reentrant=self.is_reentrant))


@parametrize_recipes
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # The teacher's pass.
def test_checkpointing_preserves_updates_or_raises(recipe, is_reentrant):
    """Recomputation updates the running statistics again, so here no pass may read them."""
    run = Run(recipe, lambda: CheckpointedNetwork(*create_network()), batch_norm="target")
    run.model.is_reentrant = is_reentrant
    if is_reentrant and any(
        isinstance(regularizer, udar.GradientPenalty) for regularizer in run.uda.regularizers
    ):
        with pytest.raises(udar.SecondDerivativeError, match="use_reentrant=False"):
            run.train_steps(1)
    else:
        actual = run.train_steps(3).copy_parameters()
        expected = Run(recipe, batch_norm="target").train_steps(3).copy_parameters()
        assert measure_error(actual, expected) < 1e-6


def count_live_tensors():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
    return len(tensors), sum(tensor.numel() for tensor in tensors)


@pytest.mark.parametrize("step_count", [60, pytest.param(10_002, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", ["exact", "finite_difference"])
def test_live_tensor_count_is_constant(method, step_count):
    regularizers = [
        udar.GradientPenalty(0.01, method=method),
        *(regularizer_class(0.01) for regularizer_class in FIRST_ORDER_CLASSES),
    ]
    run = Run(regularizers, optimizer_factory=torch.optim.Adam).train_steps(30)
    initial_counts = count_live_tensors()
    run.train_steps(step_count, first_step=30)
    assert count_live_tensors() == initial_counts
