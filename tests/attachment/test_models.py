"""`attach` on unmodified timm and torchvision classifiers."""

import copy
import functools

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch.utils._pytree import tree_leaves

import uda_regularizers as udar
from tests.harness import RecipeAfterWarmUp, create_first_order_regularizers

CLASS_COUNT = 7
MODELS_BY_HEAD_TYPE = {
    "linear": ("test_resnet", {}),
    "wider_than_num_features": ("mobilenetv3_small_050", {}),
    "functional_dropout": ("test_efficientnet", {"drop_rate": 0.5}),
    "convolution": ("dla46_c", {}),
    "norm_and_mlp": ("test_convnext", {}),
    "class_token": ("test_vit", {"img_size": 64}),
    "distilled_pair": ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 1}),
    "pair_with_batch_norm": ("levit_128s", {"img_size": 64}),
    "module_list": ("crossvit_tiny_240", {"depth": [[1, 1, 0]]}),
    "composite": ("repvit_m0_9", {}),
}


def assert_adaptation_step(model, image_size, regularizers):
    """Check one step: regularizer and head gradients, eval outputs and `state_dict` keys."""
    source, target = torch.randn(2, 2, 3, image_size, image_size)
    labels, state_keys = torch.tensor([0, 1]), list(model.state_dict())
    with torch.no_grad():
        expected = model.eval()(source)
    optimizer = torch.optim.SGD(model.train().parameters(), 0.0)
    uda = udar.attach(model, optimizer, target=[target], regularizers=regularizers)
    with torch.no_grad():
        assert torch.equal(model.eval()(source), expected)

    outputs = tree_leaves(model.train()(source))
    assert all(output.shape == (2, CLASS_COUNT) for output in outputs)
    task_loss = sum(F.cross_entropy(output, labels) for output in outputs)
    head_parameters = [
        parameter for parameter in model.parameters() if CLASS_COUNT in parameter.shape[:1]
    ]
    task_gradients = torch.autograd.grad(
        task_loss, head_parameters, retain_graph=True, materialize_grads=True
    )
    uda(task_loss).backward()
    optimizer.step()
    assert all(parameter.grad is not None for parameter in uda.parameters())
    trained_parameters = [
        parameter
        for parameter in (*model.parameters(), *uda.parameters())
        if parameter.grad is not None
    ]
    assert all(parameter.grad.isfinite().all() for parameter in trained_parameters)
    assert any(
        parameter.grad is not None and (parameter.grad != gradient).any()
        for parameter, gradient in zip(head_parameters, task_gradients, strict=True)
    )
    assert list(model.state_dict()) == state_keys
    uda.detach()


def create_regularizers():
    return [RecipeAfterWarmUp(), *create_first_order_regularizers()[1:]]


@pytest.mark.parametrize("head_type", MODELS_BY_HEAD_TYPE)
def test_every_head_type_is_supported(head_type):
    name, options = MODELS_BY_HEAD_TYPE[head_type]
    model = timm.create_model(name, num_classes=CLASS_COUNT, **options)
    assert_adaptation_step(model, 64, [*create_regularizers(), udar.GradientPenalty(0.1)])


def test_both_heads_of_a_distilled_model_are_used():
    name, options = MODELS_BY_HEAD_TYPE["distilled_pair"]
    model, regularizers = (
        timm.create_model(name, num_classes=CLASS_COUNT, **options),
        create_first_order_regularizers(),
    )
    model.set_distilled_training()
    assert_adaptation_step(model, 64, regularizers)
    assert len(regularizers[0].scales) == len(regularizers[1].copies) == 2


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "googlenet"])
def test_torchvision_model_is_supported(name):
    options = {"init_weights": False} if name == "googlenet" else {}
    model = torchvision.models.get_model(name, num_classes=CLASS_COUNT, **options)
    assert_adaptation_step(model, 64, create_regularizers())


@functools.lru_cache(maxsize=1)
def create_smallest_model(family):
    def count_parameters(name):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    name = min(timm.list_models(module=family, exclude_filters="test_*"), key=count_parameters)
    model = timm.create_model(name, num_classes=CLASS_COUNT)
    config = model.pretrained_cfg
    if config.get("fixed_input_size"):
        return model, config["input_size"][-1]
    return model, (config.get("min_input_size") or (128,))[-1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["first_order", "exact_penalty"])
@pytest.mark.parametrize("family", timm.list_modules())
def test_smallest_model_of_every_timm_family_is_supported(family, recipe):
    model, image_size = create_smallest_model(family)
    regularizers = create_regularizers() if recipe == "first_order" else [udar.GradientPenalty(0.1)]
    assert_adaptation_step(copy.deepcopy(model), image_size, regularizers)
