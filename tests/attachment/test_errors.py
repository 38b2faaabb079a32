"""Invalid arguments and call sequences raise an exception with an actionable message."""

import pytest
import torch
from torch import nn

import uda_regularizers as udar
from tests.harness import (
    Run,
    TeacherConsistency,
    create_batch,
    create_network,
    create_target_batches,
    parametrize_recipes,
)

IMAGES, _ = create_batch(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "fc"}, "got 'fc'"),
        ({"head": nn.Linear(6, 3)}, "outside it"),
        ({"head": "2"}, "Linear or a convolution"),
        ({"task": "ranking"}, "Expected task to be one of"),
        ({"task": "regression", "regularizers": [udar.KLAlignment()]}, "supports the tasks"),
        ({"forward": "both"}, "Expected forward to be one of"),
        ({"batch_norm": True}, "Expected batch_norm to be one of"),
        ({"teacher_decay": 1}, "below 1"),
        ({"augment": "strong"}, "function of a batch"),
        ({"augment": None, "regularizers": [TeacherConsistency()]}, "needs an augmented view"),
        ({"total_steps": 0}, "at least 1, got 0"),
        ({"total_steps": 1.5}, "integer, got 1.5"),
        ({"target": IMAGES}, "Wrap it in a DataLoader"),
        ({"target": 3}, "iterable of batches"),
        ({"regularizers": udar.KLAlignment(0.1)}, "to be a list"),
        ({"regularizers": [udar.KLAlignment]}, "such as KLAlignment"),
        ({"regularizers": [udar.GradientPenalty(1)] * 2}, "at most one"),
        ({"regularizers": [udar.InformationDiscriminator(1, num_features=5)]}, "=6, .* got 5"),
    ],
)
def test_failed_attach_leaves_model_and_optimizer_unchanged(options, message):
    model = create_network()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        udar.attach(model, optimizer, **options)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert optimizer.param_groups[0]["params"] == list(model.parameters())
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (lambda model: (model[:2], torch.optim.SGD(model.parameters())), "No classifier head"),
        (lambda model: (model, torch.optim.SGD(create_network().parameters())), "holds none"),
        (lambda model: (model, "adam"), "Expected a torch.optim.Optimizer"),
        (
            lambda model: (nn.DataParallel(model), torch.optim.SGD(model.parameters())),
            "DistributedDataParallel",
        ),
        (lambda model: (model, torch.optim.Muon([model[-1].weight])), "Muon trains only matrices"),
    ],
)
def test_unsupported_model_or_optimizer_raises(create_arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        udar.attach(*create_arguments(create_network()))


def test_second_attach_raises_and_preserves_the_first():
    run = Run("first_order")
    with pytest.raises(RuntimeError, match="attached already"):
        udar.attach(run.model, run.optimizer)
    assert run.train_steps(1).uda.step == 1


@parametrize_recipes
def test_missing_forward_pass_or_adapter_call_raises(recipe):
    run = Run(recipe)
    initial_parameters = run.copy_parameters()
    with pytest.raises(RuntimeError, match="Expected a forward pass"):
        run.uda(torch.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match=r"uda\(loss\)"):  # noqa: PT012
        run.compute_task_loss(0).backward()
        run.optimizer.step()
    assert all(map(torch.equal, initial_parameters, run.copy_parameters()))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, "Pass target="),
        ([], "empty, or an iterator that is exhausted"),
        ([IMAGES * 255], r"source \[.*\] and target \[.*\]"),
        ([IMAGES[:, :1]], r"\(24, 2, 4, 4\) and target \(24, 1, 4, 4\)"),
        ([IMAGES.to(torch.uint8)], "torch.float32, got torch.uint8"),
        (["image.png"], "got a str"),
    ],
)
def test_invalid_target_is_rejected_in_the_first_step(target, message):
    run = Run("KLAlignment", target=target)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        run.compute_loss(0)


def test_exhausted_target_iterator_raises():
    run = Run("KLAlignment", target=iter(create_target_batches())).train_steps(3)
    with pytest.raises(RuntimeError, match="exhausted"):
        run.train_steps(1)


def test_non_scalar_loss_raises_and_allows_a_retry():
    run = Run("first_order", task="multiclass")
    output = run.model(IMAGES)
    with pytest.raises(ValueError, match=r"scalar .* got shape \(24,\)"):
        run.uda(output.sum(dim=1))
    assert run.uda(output.mean()).isfinite()


def test_deepspeed_and_fsdp1_are_rejected_by_name():
    model = create_network()
    zero_optimizer = type("ZeroOptimizer", (), {"__module__": "deepspeed.runtime.zero"})()
    with pytest.raises(TypeError, match="DeepSpeed"):
        udar.attach(model, zero_optimizer)
    wrapper = type("FullyShardedDataParallel", (nn.Sequential,), {})(model)
    with pytest.raises(TypeError, match="FSDP1"):
        udar.attach(wrapper, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("fused", [False, True])
def test_training_with_another_optimizer_raises(fused):
    run = Run("first_order").train_steps(2)
    run.optimizer = torch.optim.Adam(run.model.parameters(), 1e-4, fused=fused)
    with pytest.raises(RuntimeError, match="attached optimizer took no step"):
        run.train_steps(8)


def test_long_accumulation_and_sharpness_aware_steps_do_not_raise():
    run = Run("first_order")
    for seed in range(17):
        run.compute_loss(seed).backward()
    run.optimizer.step()
    for seed in range(9):
        run.compute_loss(seed).backward()
        with torch.no_grad():
            for parameter in run.model.parameters():
                parameter.add_(parameter.grad, alpha=1e-3)
        run.train_steps(1)
    assert run.uda.step == 10


@pytest.mark.parametrize("recipe", ["Recommended", "CorrelationAlignment", "all_finite_difference"])
@pytest.mark.parametrize("last_layer", [nn.Identity(), nn.LayerNorm(3, elementwise_affine=False)])
def test_classifier_outside_the_model_raises(recipe, last_layer):
    run, classifier = Run(recipe, lambda: create_network().append(last_layer)), nn.Linear(3, 5)
    run.forward = lambda images: classifier(run.model(images))
    with pytest.raises(ValueError, match="head="):
        run.compute_loss(0)


def test_frozen_classifier_outside_the_model_raises():
    run, prototypes = Run("Recommended"), torch.randn(3, 5)
    run.forward = lambda images: run.model(images) @ prototypes
    with pytest.raises(ValueError, match="head="):
        run.compute_loss(0)


def test_replaced_head_error_suggests_reattaching():
    run = Run("Recommended").train_steps(1)
    run.model[-1] = nn.Linear(6, 3)
    with pytest.raises(RuntimeError, match=r"replaced after attach.*uda.detach.*attach again"):
        run.train_steps(1)


def test_keyboard_interrupt_leaves_the_model_usable():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    run = Run("first_order")
    with run.model[2].register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        run.model(IMAGES)
    assert torch.equal(run.model.eval()(IMAGES), run.model(IMAGES))
    run.model.train()
    assert run.train_steps(1).uda.step == 1
