"""Each feature around the step, through its public interface, at a usual size and ten times it."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uda_regularizers as udar
from tests.harness import RecipeAfterWarmUp, TeacherConsistency
from uda_regularizers.data.augmentation import perturb_batch

from .steps import format_milliseconds

pytestmark = pytest.mark.speed


def create_mlp(layer_count=2, class_count=10):
    blocks = [(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()) for _ in range(layer_count)]
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(128, class_count))


def attach_model(model, target, regularizer, batch_size=32):
    """Return the adapter, and a function that takes one step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0, fused=True)
    uda = udar.attach(model, optimizer, target=target, regularizers=[regularizer])
    inputs, labels = torch.randn(batch_size, 128), torch.arange(batch_size) % 10

    def step():
        optimizer.zero_grad()
        uda(F.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()

    return uda, step


def create_first_step(scale):
    model, target = create_mlp(10 * scale), [torch.randn(32, 128)]

    def run():
        uda, step = attach_model(model, target, udar.Recommended())
        step()
        uda.detach()

    return run


def create_target_step(create_target):
    def create(scale):
        target = create_target(torch.randn(1600 * scale, 128))
        return attach_model(create_mlp(), target, udar.CorrelationAlignment())[1]

    return create


def create_teacher_step(scale):
    return attach_model(create_mlp(2 * scale), [torch.randn(32, 128)], TeacherConsistency())[1]


def create_augmentation(scale):
    images = torch.randn(4 * scale, 3, 224, 224)
    return lambda: perturb_batch(images)


def create_diagnosis(scale):
    model, inputs = create_mlp(), torch.randn(2048 * scale, 128).split(64)
    source = [(batch, torch.arange(64) % 10) for batch in inputs]
    return lambda: udar.diagnose(model, source, inputs)


def create_checkpoint(scale):
    model = create_mlp(class_count=100 * scale)
    uda, step = attach_model(model, [torch.randn(32, 128)], RecipeAfterWarmUp())
    step()

    def save_and_load():
        torch.save(uda.state_dict(), file := io.BytesIO())
        uda.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    return save_and_load


FEATURES = {
    "attach and a first step, 10 layers": create_first_step,
    "a step on a rebatched loader of 1,600 samples": create_target_step(
        lambda inputs: DataLoader(TensorDataset(inputs))
    ),
    "a step on a buffered list of 1,600 samples": create_target_step(
        lambda inputs: list(inputs.split(32))
    ),
    "a step with a teacher and a view, 2 layers": create_teacher_step,
    "the default view of 4 images at 224 px": create_augmentation,
    "diagnose on 2,048 samples of each domain": create_diagnosis,
    "saving and loading the adapter, 100 classes": create_checkpoint,
}


@pytest.mark.parametrize("name", FEATURES)
def test_time_at_10x_size(benchmark_interleaved, report_result, name):
    times = benchmark_interleaved(usual=FEATURES[name](1), large=FEATURES[name](10), rounds=5)
    ratio = times["large"] / times["usual"]
    report_result(f"10x of {name}", ratio, at_most=10, note=format_milliseconds(times))
