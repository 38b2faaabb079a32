"""The default recipe's step, against hand-written MCC and against the passes that it needs."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import uda_regularizers as udar
from tests.harness import RecipeAfterWarmUp

from .steps import format_milliseconds, measure_peak_bytes

pytestmark = pytest.mark.speed


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are not views, each of which is a kernel launch on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def compute_reference_confusion(logits):
    probabilities = (logits / 2.5).softmax(dim=1)
    weights = 1 + torch.exp(-torch.special.entr(probabilities.detach()).sum(dim=1, keepdim=True))
    confusion = (probabilities * weights).T @ probabilities
    return 1 - (confusion / confusion.sum(dim=1)).trace() / len(confusion)


def create_step(create_model, inputs, labels, method, get_logits=lambda output: output):
    """`method` is a list of regularizers, or a function from a target pass to a loss."""
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, fused=True)

    def run_model():
        return get_logits(model(**inputs) if isinstance(inputs, dict) else model(inputs))

    if isinstance(method, list):
        add_terms = udar.attach(
            model, optimizer, target=[inputs], regularizers=method, rebatch=False
        )
    else:

        def add_terms(loss):
            return loss + method(run_model)

    def step():
        loss = add_terms(F.cross_entropy(run_model(), labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def run_two_passes(run_model):
    return run_model().mean() + run_model().mean()


def count_operators(step):
    step()
    with OperatorCounter() as counter:
        step()
    return counter.count


@pytest.mark.parametrize(("batch_size", "class_count"), [(32, 31), (320, 310)])
def test_small_head_step(benchmark_interleaved, report_result, batch_size, class_count):
    def create_head_step(method):
        features, labels = torch.randn(batch_size, 512), torch.arange(batch_size) % class_count
        return create_step(
            lambda: nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, class_count)),
            *(features, labels, method),
        )

    recipe = create_head_step([RecipeAfterWarmUp()])
    mcc = create_head_step(lambda run_model: compute_reference_confusion(run_model()))
    times = benchmark_interleaved(recipe=recipe, mcc=mcc)
    label = f"Small head, batch {batch_size}, {class_count} classes"
    ratio, note = times["recipe"] / times["mcc"], format_milliseconds(times)
    report_result(f"{label}: the default in MCC steps", ratio, at_most=2, note=note)
    count = count_operators(recipe) - count_operators(create_head_step(run_two_passes))
    report_result(f"{label}: operators that the default adds", count, at_most=100)
    count = count_operators(create_head_step([udar.KLAlignment()]))
    count -= count_operators(create_head_step(lambda run_model: run_model().mean()))
    report_result(f"{label}: operators that KL adds", count, at_most=40)


@pytest.mark.parametrize("name", ["resnet18", "vit_small_patch16_224", "text"])
def test_overhead_over_three_passes(benchmark_interleaved, report_result, name):
    if name == "text":
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        tokens = torch.randint(1000, (8, 32))
        config = transformers.BertConfig(**sizes, num_labels=8)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    else:
        inputs = torch.randn(8, 3, 96, 96)

    def create_model():
        if name == "text":
            return transformers.BertForSequenceClassification(config)
        return timm.create_model(name, num_classes=8, img_size=96 if "vit" in name else None)

    def create_model_step(method):
        return create_step(
            create_model, inputs, torch.arange(8), method, lambda x: getattr(x, "logits", x)
        )

    times = benchmark_interleaved(
        recipe=create_model_step([RecipeAfterWarmUp()]), passes=create_model_step(run_two_passes)
    )
    label = f"The default on {name}, over its three passes"
    report_result(label, times["recipe"] / times["passes"], None, 1.03, format_milliseconds(times))


@pytest.mark.parametrize("image_size", [128, 256, 512])
def test_segmentation_scales_like_the_model(benchmark_interleaved, report_result, image_size):
    images = torch.randn(2, 3, image_size, image_size)
    labels = torch.randint(19, (2, image_size, image_size))
    steps = {
        name: create_step(
            lambda: lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=19),
            *(images, labels, method, lambda output: output["out"]),
        )
        for name, method in {"recipe": [RecipeAfterWarmUp()], "plain": lambda _: 0}.items()
    }
    times, label = benchmark_interleaved(**steps, rounds=3), f"LR-ASPP, 19 classes, {image_size} px"
    report_result(f"{label}: plain steps", times["recipe"] / times["plain"])
    recipe_bytes, plain_bytes = map(measure_peak_bytes, steps.values())
    report_result(f"{label}: memory over a plain step's", recipe_bytes / plain_bytes)
