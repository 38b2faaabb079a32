"""`torch.compile` on an attached model, and on a function that calls it."""

import pytest
import torch

import uda_regularizers as udar
from tests.harness import RECIPES, Run, create_batch, create_network, parametrize_recipes
from tests.helpers import measure_error


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def has_exact_penalty(recipe):
    penalties = [
        regularizer
        for regularizer in RECIPES[recipe]()
        if isinstance(regularizer, udar.GradientPenalty)
    ]
    return any(not penalty.uses_finite_difference for penalty in penalties)


def create_compiled_run(recipe, compile_mode, backend="aot_eager"):
    run = Run(recipe)
    if compile_mode == "wrapper":
        run.forward = torch.compile(run.model, backend=backend)
    elif compile_mode == "in_place":
        run.model.compile(backend=backend)
    else:
        run.forward = torch.compile(lambda x: run.model(x), backend=backend)
    return run


@parametrize_recipes
@pytest.mark.parametrize("compile_mode", ["wrapper", "in_place", "function"])
def test_compiled_training_matches_eager_or_raises(recipe, compile_mode):
    run = create_compiled_run(recipe, compile_mode)
    try:
        run.train_steps(3)
    except udar.SecondDerivativeError as error:
        assert has_exact_penalty(recipe)
        assert run.uda.step == 0
        assert "finite_difference" in str(error)  # noqa: PT017
    else:
        actual = run.copy_parameters()
        expected = Run(recipe).train_steps(3).copy_parameters()
        assert measure_error(actual, expected) < 1e-5


def test_inductor_matches_eager_with_all_regularizers():
    run = create_compiled_run("all_finite_difference", "wrapper", "inductor").train_steps(2)
    actual = run.copy_parameters()
    expected = Run("all_finite_difference").train_steps(2).copy_parameters()
    assert measure_error(actual, expected) < 1e-4


def test_attach_after_compilation_requires_compiler_reset():
    run = Run([])
    run.uda.detach()
    run.forward = torch.compile(run.model, backend="aot_eager")
    run.compute_task_loss(0)
    target = [torch.randn(5, 2, 4, 4)]
    uda = udar.attach(run.forward, run.optimizer, target=target, regularizers=[udar.KLAlignment()])
    with pytest.raises(RuntimeError, match=r"torch.compiler.reset\(\)"):
        uda(run.compute_task_loss(0))
    torch.compiler.reset()
    assert uda(run.compute_task_loss(0)).isfinite()


@pytest.mark.parametrize("strict", [True, False])
def test_attached_model_exports_in_eval_mode(strict):
    run, (images, _) = Run("all_exact").train_steps(1), create_batch(0)
    exported = torch.export.export(run.model.eval(), (images,), strict=strict)
    assert torch.allclose(exported.module()(images), run.model(images))
    run.model.train()
    assert run.train_steps(1).uda.step == 2


def test_target_pass_uses_the_compiled_model_that_was_attached():
    batch_sizes = []

    def record_calls(graph_module, _):
        def run_graph(*args):
            batch_sizes.extend(
                len(arg) for arg in args if getattr(arg, "shape", ())[1:] == (2, 4, 4)
            )
            return graph_module(*args)

        return run_graph

    run = Run("Recommended", lambda: torch.compile(ModelWithLoss(), backend=record_calls))
    run.train_steps(1)
    assert set(batch_sizes) == {24, 20}


class ModelWithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = create_network()[:-1], torch.nn.Linear(6, 3)

    def forward(self, images, labels=None):
        logits = self.head(self.body(images))
        return logits if labels is None else torch.nn.functional.cross_entropy(2 * logits, labels)


def test_task_is_inferred_through_a_compiled_loss():
    run = Run("Recommended", lambda: torch.compile(ModelWithLoss()))
    run.compute_task_loss = lambda seed, _: run.model(*create_batch(seed))
    assert run.train_steps(2).uda.task.name == "multiclass"
