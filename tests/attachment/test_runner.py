"""The target, augmented and teacher passes of `ForwardRunner`."""

import copy
import functools

import pytest
import torch
from torch import nn

import uda_regularizers as udar
from tests.harness import (
    RECIPES,
    Run,
    TeacherConsistency,
    create_group_norm,
    create_network,
    create_target_batches,
    mirror_images,
    parametrize_recipes,
)
from tests.helpers import measure_error

create_model = functools.partial(create_network, create_group_norm)


@pytest.mark.parametrize(("forward", "expected"), [("auto", 4), ("joint", 3)])
def test_each_pass_runs_once_for_all_regularizers(forward, expected):
    run = Run([TeacherConsistency(), TeacherConsistency(), udar.Recommended()], forward=forward)
    calls = []
    run.model[0].register_forward_hook(lambda *_: calls.append(None))
    run.train_steps(1)
    assert len(calls) == expected


def test_views_and_teacher_match_explicit_passes():
    regularizer, batches = TeacherConsistency(), []
    regularizer.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    run = Run([regularizer], create_model, teacher_decay=0.2, rebatch=False)
    teacher = copy.deepcopy(run.model).eval()
    for step, decay in enumerate([1 / 10, 2 / 11, 0.2]):
        run.train_steps(1, step)
        for average, parameter in zip(teacher.parameters(), run.model.parameters(), strict=True):
            average.data.lerp_(parameter.data, 1 - decay)
    student, images = copy.deepcopy(run.model), create_target_batches()[0]
    run.compute_loss(3)
    assert measure_error(batches[-1].teacher_logits, teacher(images)) < 1e-6
    assert measure_error(batches[-1].target_logits, student(images)) < 1e-6
    assert measure_error(batches[-1].augmented_features, student[:-1](mirror_images(images))) < 1e-6
    assert all(module.training for module in run.model.modules())


@parametrize_recipes
@pytest.mark.usefixtures("fixed_noise")
def test_joint_equals_separate_without_batch_norm(recipe):
    runs = [
        Run(recipe, create_model, device_or_dtype=torch.float64, forward=name)
        for name in ("joint", "auto")
    ]
    assert measure_error(*(run.train_steps(3).copy_parameters() for run in runs)) < 1e-9


def test_target_pass_uses_the_precision_of_the_source_pass():
    run, dtypes = Run("Recommended"), []
    run.model[0].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        loss = run.compute_task_loss(0)
    run.uda(loss)
    assert dtypes == [torch.bfloat16] * 2


def test_target_pass_draws_new_dropout_masks_in_every_step():
    def create_masking_model():
        return nn.Sequential(nn.Dropout(), *create_model())

    run, masks = Run(RECIPES["CorrelationAlignment"](), create_masking_model), []
    run.model[0].register_forward_hook(lambda _, __, output: masks.append(output[:20] == 0))
    for _ in range(3):
        torch.manual_seed(0)
        run.compute_loss(0)
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == 4
