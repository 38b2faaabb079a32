"""The invariants of `attach` that docs/attach.md lists, for every regularizer."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import nn

import uda_regularizers as udar
from tests import reference
from tests.harness import (
    RECIPES,
    REGULARIZER_CLASSES,
    Run,
    create_batch,
    create_group_norm,
    create_network,
    create_target_batches,
    parametrize_recipes,
)
from tests.helpers import get_gradients, measure_error

IMAGES, LABELS = create_batch(0)


def has_no_hooks(model):
    return not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@parametrize_recipes
def test_attach_preserves_state_dict_and_eval_outputs(recipe):
    run = Run(recipe).train_steps(2)
    unattached_model = create_network()
    unattached_model.load_state_dict(run.model.state_dict(), strict=True)
    assert torch.equal(run.model.eval()(IMAGES), unattached_model.eval()(IMAGES))


@parametrize_recipes
def test_copies_and_pickles_have_no_hooks(recipe):
    run = Run(recipe).train_steps(1)
    loss = run.compute_task_loss(1)
    pickled_model = pickle.dumps(run.model)
    assert b"uda_regularizers" not in pickled_model
    copies = [copy.deepcopy(run.model), pickle.loads(pickled_model), ModelEmaV3(run.model).module]
    assert all(map(has_no_hooks, [*copies, torch.optim.swa_utils.AveragedModel(run.model)]))
    assert not has_no_hooks(run.model)
    assert run.uda(loss).isfinite()


def test_joint_forward_normalizes_both_domains_and_returns_the_source():
    run, source_only_run = Run("InformationDiscriminator", forward="joint", rebatch=False), Run([])
    output = run.model(IMAGES)
    expected = source_only_run.model(torch.cat([IMAGES, create_target_batches()[0]]))[:24]
    assert torch.equal(output, expected)
    assert torch.equal(run.model[1].running_mean, source_only_run.model[1].running_mean)


# The head-only mode has no KL term, so its scales stay constant.
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "recipe_head_only"])
def test_optimizer_trains_all_regularizer_parameters(recipe):
    run = Run(recipe)
    initial_values = {parameter: parameter.detach().clone() for parameter in run.uda.parameters()}
    run.train_steps(8)
    assert list(initial_values) == list(run.uda.parameters())
    assert not any(
        torch.equal(parameter, initial_value) for parameter, initial_value in initial_values.items()
    )
    assert run.uda.step == 8
    assert run.uda.metrics
    assert not any(value.requires_grad for value in run.uda.metrics.values())


@parametrize_recipes
def test_recipe_changes_the_trained_parameters(recipe):
    # The default does not adapt to a target whose logits spread much wider than the source's.
    target = [images / 2 for images in create_target_batches()]
    run, source_only_run = Run(recipe, target=target).train_steps(8), Run([]).train_steps(8)
    assert measure_error(run.model.parameters(), source_only_run.model.parameters()) > 1e-5


def test_attach_does_not_affect_other_models():
    other_model, results = create_network(), []
    expected = copy.deepcopy(other_model)(IMAGES)
    run = Run("all_exact")

    def run_in_thread(*_):
        thread = threading.Thread(target=lambda: results.append(other_model(IMAGES)))
        thread.start()
        thread.join()

    run.model[2].register_forward_hook(run_in_thread)
    run.train_steps(1)
    assert results
    assert all(torch.equal(result, expected) for result in results)
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("regularizer_class", REGULARIZER_CLASSES)
def test_zero_weight_disables_regularizer_and_draws_no_target(regularizer_class):
    run = Run([regularizer_class(0)], target=iter(())).train_steps(3)
    assert measure_error(run.model.parameters(), Run([]).train_steps(3).model.parameters()) == 0


@parametrize_recipes
def test_adapter_is_identity_in_eval_mode_and_under_no_grad(recipe):
    run, loss = Run(recipe), torch.ones((), requires_grad=True)
    with torch.no_grad():
        run.model(IMAGES)
        assert run.uda(loss) is loss
    run.model.eval()
    assert run.uda(loss) is loss


@parametrize_recipes
def test_paused_and_detached_runs_match_source_only_training(recipe):
    expected = Run([]).train_steps(2).model
    paused_run, detached_run = Run(recipe), Run(recipe)
    initial_parameters = [parameter.detach().clone() for parameter in paused_run.uda.parameters()]
    with paused_run.uda.paused():
        paused_run.train_steps(2)
    detached_run.uda.detach()
    detached_run.compute_loss = detached_run.compute_task_loss
    detached_run.train_steps(2)
    for run in (paused_run, detached_run):
        assert measure_error(run.model.parameters(), expected.parameters()) == 0
    assert all(map(torch.equal, initial_parameters, paused_run.uda.parameters()))
    assert has_no_hooks(detached_run.model)
    assert detached_run.optimizer.param_groups[0]["params"] == list(detached_run.model.parameters())
    udar.attach(detached_run.model, detached_run.optimizer, target=create_target_batches())


def test_kl_on_an_unmodified_model_returns_the_sample():
    run = Run(
        [udar.KLAlignment(0.1, estimator="plain")],
        device_or_dtype=torch.float64,
        forward="joint",
        rebatch=False,
    )
    mean = copy.deepcopy(run.model)(torch.cat([IMAGES, create_target_batches()[0]]).double())
    torch.manual_seed(1)
    output = run.model(IMAGES.double())
    torch.manual_seed(1)
    std = F.softplus(torch.zeros_like(mean)) + 1e-4
    sample = mean + std * torch.randn_like(mean)
    assert measure_error(output, sample[:24]) < 1e-12
    expected = 0.1 * reference.mixture_divergences(sample, mean, std, 24).sum()
    assert measure_error(run.uda(0 * output.sum()), expected) < 1e-12


def test_kl_uses_an_existing_gaussian_latent():
    def create_latent_model():
        return nn.Sequential(nn.Flatten(), nn.Linear(32, 8), udar.GaussianLatent(), nn.Linear(4, 3))

    run = Run("KLAlignment", create_latent_model)
    assert not list(run.uda.parameters())
    run.uda(0 * run.compute_task_loss(0)).backward()
    assert run.model[1].weight.grad.abs().sum(dim=1).all()
    assert not run.model[3].weight.grad.any()


def test_features_are_captured_before_dropout():
    run = Run(
        "SpectralPenalty", lambda: create_network(create_group_norm, dropout=0.5), rebatch=False
    )
    features = copy.deepcopy(run.model)[:-2](torch.cat([IMAGES, create_target_batches()[0]]))
    run.compute_loss(0)
    expected = sum(map(reference.spectral_penalty, features.split(24)))
    assert measure_error(run.uda.metrics["spectral_penalty"], expected) < 1e-5


def test_adapter_syncs_weights_and_dtype_changed_after_attach():
    run = Run("first_order")
    run.model.load_state_dict(create_network().state_dict())
    run.model.double()
    run.train_steps(1)
    assert run.uda.metrics["label_distance"] == 0
    assert {parameter.dtype for parameter in run.uda.parameters()} == {torch.float64}


@parametrize_recipes
def test_unused_forward_pass_is_freed_without_garbage_collection(recipe):
    run, input_references = Run(recipe), []
    run.model[0].register_forward_pre_hook(
        lambda _, args: input_references.append(weakref.ref(args[0]))
    )
    gc.disable()
    try:
        run.model(IMAGES.clone())
        assert input_references[0]() is None
    finally:
        gc.enable()
    run.compute_loss(0).backward()
    assert all(gradient.isfinite().all() for gradient in get_gradients(run.all_modules))


@parametrize_recipes
def test_state_loads_with_weights_only(recipe):
    buffer = io.BytesIO()
    torch.save(Run(recipe).train_steps(2).uda.state_dict(), buffer)
    buffer.seek(0)
    restored_run = Run(recipe)
    restored_run.uda.load_state_dict(torch.load(buffer, weights_only=True))
    assert restored_run.uda.step == 2
