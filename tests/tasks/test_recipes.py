"""The default and the named regularizers on every task besides multiclass."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, r2_score
from torch import nn

import uda_regularizers as udar
from tests.tasks.problems import (
    TASK_NAMES,
    compute_loss,
    create_batch,
    create_batches,
    create_model,
)

parametrize_tasks = pytest.mark.parametrize("task", TASK_NAMES)


class TaskRun:
    def __init__(self, task, /, **options):
        torch.manual_seed(0)
        self.task, self.model = task, create_model(task)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
        self.target = create_batches(task, 0.01 if task == "binary" else 1.0)
        options = {"target": self.target[:1], "total_steps": 60, "rebatch": False} | options
        self.uda = udar.attach(self.model, self.optimizer, **options)

    def train_steps(self, steps):
        for seed in steps:
            torch.manual_seed(seed)
            inputs, labels = create_batch(self.task, seed)
            loss = self.uda(compute_loss(self.task, self.model(inputs), labels))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return self


@parametrize_tasks
def test_default_infers_the_task_and_resumes_exactly(task):
    run = TaskRun(task).train_steps(range(40))
    assert run.uda.task.name == task
    assert not run.uda.regularizers[0].is_warming_up
    assert run.uda.regularizers[0].describe()
    file = io.BytesIO()
    torch.save([item.state_dict() for item in (run.model, run.optimizer, run.uda)], file)
    resumed = TaskRun(task)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for item, state in zip((resumed.model, resumed.optimizer, resumed.uda), states, strict=True):
        item.load_state_dict(state)
    assert resumed.uda.task == run.uda.task
    expected, actual = (item.train_steps(range(40, 45)).model for item in (run, resumed))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@parametrize_tasks
def test_negligible_weight_trains_like_the_source_alone(task):
    actual = TaskRun(task, regularizers=[udar.Recommended(1e-20)]).train_steps(range(30))
    expected = TaskRun(task, regularizers=[]).train_steps(range(30))
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("forward", ["auto", "joint"])
@pytest.mark.parametrize("method", ["exact", "finite_difference"])
@parametrize_tasks
def test_default_combines_with_the_penalty(task, method, forward):
    regularizers = [udar.Recommended(), udar.GradientPenalty(1e-3, method=method)]
    run = TaskRun(task, regularizers=regularizers, forward=forward).train_steps(range(35))
    assert not run.uda.regularizers[0].is_warming_up
    assert all(value.isfinite() for value in run.uda.metrics.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@parametrize_tasks
def test_default_trains_under_autocast(task, dtype):
    run = TaskRun(task)
    for seed in range(40):
        inputs, labels = create_batch(task, seed)
        with torch.autocast("cpu", dtype):
            loss = run.uda(compute_loss(task, run.model(inputs), labels))
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()
    assert run.uda.task.name == task
    assert not run.uda.regularizers[0].is_warming_up
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_compiled_model_trains_like_the_eager_one(task):
    """These tasks differentiate the loss once more in each step."""
    torch.compiler.reset()
    expected, run = TaskRun(task).train_steps(range(25)), TaskRun(task)
    run.model.compile(backend="aot_eager")
    actual = run.train_steps(range(25)).model.state_dict()
    torch.testing.assert_close(actual, expected.model.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *((task, "kl") for task in ("multilabel", "regression", "segmentation")),
        *((task, "mcc") for task in ("binary", "multilabel", "regression")),
        ("segmentation", "consistency"),
    ],
)
def test_unfit_regularizer_is_rejected(task, name):
    with pytest.raises(ValueError, match=f"got task='{task}'"):
        TaskRun(task, regularizers=[udar.create_regularizer(name)], task=task).train_steps([0])


def test_state_of_another_task_is_rejected():
    state = TaskRun("binary").train_steps([0]).uda.state_dict()
    with pytest.raises(ValueError, match="task='regression', got one of 'binary'"):
        TaskRun("regression").train_steps([0]).uda.load_state_dict(state)


def test_version_3_state_loads():
    model = nn.Linear(6, 3)
    uda = udar.attach(model, torch.optim.SGD(model.parameters()), target=[torch.randn(9, 6)])
    uda(F.cross_entropy(model(torch.randn(9, 6)), torch.arange(9) % 3))
    expected = copy.deepcopy(uda.state_dict())
    stored = {key: value for key, value in expected.items() if not key.count(".rates.")}
    stored = {key: value for key, value in stored.items() if not key.count(".support.")}
    stored["_extra_state"] = {**stored["_extra_state"], "format_version": 3}
    del stored["_extra_state"]["task"]
    uda.reset()
    uda.load_state_dict(stored)
    key = "regularizers.0.agreement.memory.directions"
    assert expected[key].any()
    assert torch.equal(uda.state_dict()[key], expected[key])


@pytest.mark.parametrize("function", [F.mse_loss, F.l1_loss, F.smooth_l1_loss])
def test_regression_term_scales_with_the_loss_and_the_labels(function):
    def compute_term(scale):
        run = TaskRun("regression").train_steps(range(60))
        inputs, labels = create_batch("regression", 99)
        loss = scale * function(run.model(inputs), labels)
        torch.manual_seed(0)
        return (run.uda(loss) - loss).item()

    assert compute_term(1) > 0
    assert compute_term(100) == pytest.approx(100 * compute_term(1), rel=1e-2)


@parametrize_tasks
def test_diagnosis_matches_scikit_learn(task):
    run, source = TaskRun(task).train_steps(range(8)), create_batches(task)
    inputs, labels = map(torch.cat, zip(*source, strict=True))
    outputs = run.model.eval()(inputs).detach()
    if task == "regression":
        expected = r2_score(labels, outputs)
    elif task == "segmentation":
        pair = labels[:, 1:].flatten(), outputs.argmax(dim=1)[:, 1:].flatten()
        expected = f1_score(*pair, average="macro")
    else:
        average = "binary" if task == "binary" else "macro"
        expected = f1_score(labels.squeeze(1), (outputs > 0).squeeze(1), average=average)
    for diagnosis in (udar.diagnose(run.model, source, run.target), run.uda.diagnose(source)):
        assert diagnosis.task == task
        assert diagnosis.source_fit == pytest.approx(expected, abs=1e-5)
        assert all(map(torch.isfinite, torch.tensor(list(diagnosis.numbers().values()))))


@parametrize_tasks
def test_score_prefers_a_trained_model(task):
    run, source = TaskRun(task), create_batches(task)
    untrained_score = udar.diagnose(run.model, source, run.target).score
    run.train_steps(range(60))
    assert udar.diagnose(run.model, source, run.target).score > untrained_score + 0.1


def test_diagnose_asks_for_the_task_without_labels():
    batches = [torch.randn(16, 6)]
    with pytest.raises(ValueError, match="Pass task="):
        udar.diagnose(create_model("binary"), batches, batches)
    assert udar.diagnose(create_model("binary"), batches, batches, task="binary").confidence > 0.5
