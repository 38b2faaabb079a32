"""The Accelerate and timm training loops of docs/trainers.md."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from timm.utils import ModelEmaV3, NativeScaler

from tests.harness import Run, create_batch, parametrize_recipes
from tests.helpers import get_gradients, measure_cosine, measure_error

pytestmark = pytest.mark.usefixtures("fixed_noise")


@parametrize_recipes
def test_accelerate_matches_manual_loop_and_restores_state(recipe, tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, run = Accelerator(cpu=True, gradient_accumulation_steps=2), Run(recipe)
    model, optimizer = accelerator.prepare(run.model, run.optimizer)
    accelerator.register_for_checkpointing(run.uda)
    for seed in range(4):
        images, labels = create_batch(seed)
        with accelerator.accumulate(model):
            accelerator.backward(run.uda(F.cross_entropy(model(images), labels)))
            optimizer.step()
            optimizer.zero_grad()

    manual_run = Run(recipe)
    for seed in range(4):
        (manual_run.compute_loss(seed) / 2).backward()
        if seed % 2:
            manual_run.optimizer.step()
            manual_run.optimizer.zero_grad()
    assert measure_error(run.copy_parameters(), manual_run.copy_parameters()) < 1e-6

    accelerator.save_state(tmp_path)
    run.train_steps(1)
    accelerator.load_state(tmp_path)
    assert run.uda.step == 2


@parametrize_recipes
def test_timm_loop_matches_float32_and_updates_ema(recipe):
    run, scaler = Run(recipe), NativeScaler("cpu")
    scaler.load_state_dict(scaler.state_dict() | {"scale": 64.0})
    ema = ModelEmaV3(run.model, decay=0.0)
    for seed in range(2):
        run.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = run.compute_loss(seed)
        parameters = [*run.model.parameters(), *run.uda.parameters()]
        scaler(loss, run.optimizer, clip_grad=100.0, parameters=parameters)
        ema.update(run.model)
    actual = get_gradients(run.all_modules)
    expected = get_gradients(Run(recipe).train_steps(2).all_modules)
    assert measure_cosine(actual, expected) > 0.99
    assert measure_error(ema.module.parameters(), run.model.parameters()) < 1e-6
