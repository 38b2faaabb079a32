"""`GradientPenalty` through `attach`, on timm architectures."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import uda_regularizers as udar
from tests import reference
from tests.harness import Run, create_batch, create_network
from tests.helpers import get_gradients, measure_cosine, measure_error

WEIGHT = 0.1
DROPOUT_OPTIONS = {"drop_rate": 0.2, "drop_path_rate": 0.2}
MODEL_OPTIONS = {
    "test_resnet": DROPOUT_OPTIONS | {"zero_init_last": False},
    "test_efficientnet": DROPOUT_OPTIONS,
    "test_efficientnet_gn": {},
    "test_efficientnet_evos": {},
    "test_byobnet": {},
    "test_convnext": DROPOUT_OPTIONS | {"ls_init_value": 1.0},
    "test_nfnet": {},
    "test_mambaout": {},
    "test_vit": DROPOUT_OPTIONS | {"img_size": 32},
    "mobilenetv3_small_050": {},
    "regnety_002": {},
    "ghostnet_050": {},
    "densenet121": {"block_config": (1, 2), "growth_rate": 4},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "depths": (2, 1), "window_size": 4},
    "mixer_s32_224": {"img_size": 32},
    "xcit_nano_12_p16_224": {"depth": 1},
}


def create_model(name, dtype=torch.float64):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=5, **MODEL_OPTIONS.get(name, {})).to(dtype)


def compute_task_loss(model, batch_size=4):
    torch.manual_seed(1)
    images = torch.randn(batch_size, 3, 32, 32).to(next(model.parameters()).dtype)
    return F.cross_entropy(model(images), torch.arange(batch_size) % 5)


def compute_gradients(model, weight=WEIGHT, batch_size=4, use_bf16=False, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    uda = udar.attach(model, optimizer, regularizers=[udar.GradientPenalty(weight, **options)])
    with torch.autocast("cpu", enabled=use_bf16):
        loss = uda(compute_task_loss(model, batch_size))
    loss.backward()
    return get_gradients(model)


def compute_reference_gradients(model, parameters=None):
    with reference.use_unfused_operators():
        loss = compute_task_loss(model)
    reference.add_gradient_penalty(loss, parameters or model.parameters(), WEIGHT).backward()
    return get_gradients(model)


def compute_penalty_gradients(name, **options):
    dtype = options.pop("dtype", torch.float64)
    penalized, unpenalized = (
        compute_gradients(create_model(name, dtype), weight, **options) for weight in (1.0, 0.0)
    )
    return [total - task for total, task in zip(penalized, unpenalized, strict=True)]


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_exact_equals_double_backward(name):
    model, reference_model = create_model(name), create_model(name)
    actual = compute_gradients(model)
    expected = compute_reference_gradients(reference_model)
    assert measure_error(actual, expected) < 1e-7
    assert all(
        measure_error(*pair) < 1e-9
        for pair in zip(model.buffers(), reference_model.buffers(), strict=True)
    )


def test_exact_equals_double_backward_with_frozen_norm_layers():
    models = [create_model("test_resnet") for _ in range(2)]
    for model in models:
        timm.utils.freeze(model, "layer1")
        model.layer2.eval()
    actual = compute_gradients(models[0])
    expected = compute_reference_gradients(models[1])
    assert measure_error(actual, expected) < 1e-10


@pytest.mark.parametrize("method", ["exact", "finite_difference"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_non_reentrant_checkpointing_preserves_gradients(name, method):
    model = create_model(name)
    model.set_grad_checkpointing()
    actual = compute_gradients(model, method=method)
    expected = compute_gradients(create_model(name), method=method)
    assert measure_error(actual, expected) < 1e-9


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_bf16_gradients_approximate_float32(name):
    def measure_bf16_cosine(weight):
        gradients = [
            compute_gradients(create_model(name, torch.float32), weight, 16, use_bf16)
            for use_bf16 in (True, False)
        ]
        return measure_cosine(*gradients)

    assert measure_bf16_cosine(WEIGHT) > min(0.99, measure_bf16_cosine(0.0) - 0.05)


def test_head_scope_equals_double_backward_over_head_parameters():
    reference_model = create_model("test_vit")
    expected = compute_reference_gradients(reference_model, list(reference_model.head.parameters()))
    actual = compute_gradients(create_model("test_vit"), scope="head")
    assert measure_error(actual, expected) < 1e-10


@pytest.mark.parametrize("method", ["exact", "finite_difference"])
def test_every_k_applies_k_times_the_weight_on_every_kth_step(method):
    def collect_step_gradients(penalty):
        run = Run([penalty], optimizer_factory=lambda parameters: torch.optim.SGD(parameters, 0.0))
        return [get_gradients(run.train_steps(1).model) for _ in range(4)]

    penalized, unpenalized = (
        collect_step_gradients(udar.GradientPenalty(weight, method=method))[0]
        for weight in (0.3, 0)
    )
    actual = collect_step_gradients(udar.GradientPenalty(0.1, every=3, method=method))
    assert all(
        measure_error(*pair) < 1e-5
        for pair in zip(actual, [penalized, unpenalized, unpenalized, penalized], strict=True)
    )


@pytest.mark.parametrize("method", ["exact", "finite_difference"])
@pytest.mark.parametrize("position", [0, 1])
def test_penalty_includes_kl_term_in_any_regularizer_order(position, method):
    regularizers = [udar.KLAlignment(0.3)]
    regularizers.insert(position, udar.GradientPenalty(WEIGHT, method=method, radius=1e-7))
    run, reference_run = (
        Run(regularizers, device_or_dtype=torch.float64),
        Run([udar.KLAlignment(0.3)], device_or_dtype=torch.float64),
    )
    torch.manual_seed(1)
    run.compute_loss(0).backward()
    torch.manual_seed(1)
    reference.add_gradient_penalty(
        reference_run.compute_loss(0), reference_run.model.parameters(), WEIGHT
    ).backward()
    tolerance = 1e-9 if method == "exact" else 1e-4
    actual = get_gradients(run.all_modules)
    expected = get_gradients(reference_run.all_modules)
    assert measure_error(actual, expected) < tolerance


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_resnet"])
def test_finite_difference_converges_to_the_exact_gradient(name):
    """Dropout and drop-path are enabled, so the replay must reproduce the random state."""
    actual = compute_penalty_gradients(name, method="finite_difference", radius=1e-8)
    assert measure_error(actual, compute_penalty_gradients(name)) < 1e-3


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "test_resnet"])
def test_finite_difference_ignores_kinks_at_the_default_radius(name, is_checkpointed):
    torch.manual_seed(0)
    template = timm.create_model(name, num_classes=8)
    template.set_grad_checkpointing(is_checkpointed and "resnet" in name)
    images, labels = torch.randn(8, 3, 64, 64), torch.arange(8)

    def compute_gradient(weight, **options):
        model, regularizers = copy.deepcopy(template), [udar.GradientPenalty(weight, **options)]
        uda = udar.attach(model, torch.optim.SGD(model.parameters()), regularizers=regularizers)
        uda(F.cross_entropy(model(images), labels)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()

    plain, exact = compute_gradient(0), compute_gradient(0.1)
    actual = compute_gradient(0.1, method="finite_difference")
    assert measure_error([actual - plain], [exact - plain]) < 0.1


def test_finite_difference_updates_running_statistics_once():
    model, reference_model = create_model("test_resnet"), create_model("test_resnet")
    compute_gradients(model, method="finite_difference")
    compute_task_loss(reference_model)
    assert all(map(torch.equal, model.state_dict().values(), reference_model.state_dict().values()))


def test_finite_difference_restores_the_weights_after_an_exception():
    run = Run("finite_difference").train_steps(1)
    loss = run.compute_task_loss(1)
    previous_tensors = copy.deepcopy(run.copy_state_tensors())
    run.model[4].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.uda(loss)
    assert all(map(torch.equal, run.copy_state_tensors(), previous_tensors))


class OnceDifferentiableSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0].cos()


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_model_factory(function):
    return lambda: nn.Sequential(*create_network()[:5], FunctionLayer(function), nn.Linear(6, 3))


def test_missing_second_derivative_error_names_operator_and_alternative():
    with pytest.raises(udar.SecondDerivativeError, match=r"Once.*layer '4'.*finite_difference"):
        Run("GradientPenalty", create_model_factory(OnceDifferentiableSine.apply)).train_steps(1)
    runs = [
        Run("finite_difference", create_model_factory(function)).train_steps(2)
        for function in (OnceDifferentiableSine.apply, torch.sin)
    ]
    assert measure_error(*(run.copy_parameters() for run in runs)) < 1e-5


def test_penalize_without_attach_matches_reference():
    images, labels = create_batch(0)
    results = []
    for add_penalty in (
        udar.GradientPenalty(WEIGHT).penalize,
        lambda *args: reference.add_gradient_penalty(*args, WEIGHT),
    ):
        model = Run([]).model
        loss = add_penalty(F.cross_entropy(model(images), labels), model.parameters())
        loss.backward()
        results.append([loss, *get_gradients(model)])
    assert measure_error(*results) < 1e-5
