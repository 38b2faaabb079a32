"""The trainer, the compiled step, checkpoints and run directories."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch

from examples.pipeline.data.tasks import load_task
from examples.pipeline.execution import run
from examples.pipeline.execution.cuda_graph import compile_training_step
from examples.pipeline.execution.run_directory import RunDirectory, read_results
from examples.pipeline.execution.trainer import Trainer
from examples.pipeline.experiments.methods import list_methods
from tests.helpers import measure_error

from .helpers import CPU, make_short_settings


def train_and_get_parameters(settings, task):
    trainer = Trainer(settings, task, CPU)
    for _ in range(2):
        trainer.run_step()
    return list(trainer.model.parameters())


@pytest.mark.parametrize("method", list_methods())
def test_training_is_independent_of_target_labels(data_root, method):
    settings = make_short_settings(method)
    task = load_task(settings, data_root)
    target = task.target._make(domain._replace(labels=domain.labels * 0) for domain in task.target)
    expected = train_and_get_parameters(settings, task)
    actual = train_and_get_parameters(settings, task._replace(target=target))
    erm_parameters = train_and_get_parameters(make_short_settings("erm"), task)
    assert measure_error(actual, expected) == 0
    assert (measure_error(erm_parameters, expected) > 0) == (method != "erm")


@pytest.mark.usefixtures("fixed_noise")
def test_traced_step_matches_eager_step(data_root, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda trace, **_: trace)
    monkeypatch.setattr(Trainer, "_sample_indices", lambda *_: torch.arange(8))
    settings = make_short_settings("kl-gp", optimizer="sgd")
    trainers = [Trainer(settings, load_task(settings, data_root), CPU) for _ in range(2)]
    for trainer in trainers:
        trainer.run_step()
    for run_step in (compile_training_step(trainers[0]), trainers[1].run_step):
        run_step()
        run_step()
    assert measure_error(*(trainer.model.parameters() for trainer in trainers)) < 1e-5


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({"avx2": True, "avx512_bf16": False}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)],
)
def test_autocast_dtype_matches_cpu_capabilities(data_root, monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    settings, dtypes = make_short_settings("erm", bf16=True), []
    trainer = Trainer(settings, load_task(settings, data_root), CPU)
    trainer.model[0].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    trainer.run_step()
    assert dtypes == [expected]


def test_resumed_run_matches_uninterrupted_run(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_MIN_SECONDS_BETWEEN_CHECKPOINTS", 0)
    settings = make_short_settings("recommended", steps=20)
    uninterrupted, resumed = (
        RunDirectory(tmp_path / name, settings) for name in ("uninterrupted", "resumed")
    )
    list(run.iterate_steps(uninterrupted, data_root, CPU))
    list(itertools.islice(run.iterate_steps(resumed, data_root, CPU), 13))
    assert next(iter(list(run.iterate_steps(resumed, data_root, CPU)))) == 8, "an epoch has 8 steps"
    directories = resumed, uninterrupted
    weights = [directory.load_checkpoint()["model"].values() for directory in directories]
    assert measure_error(*weights) == 0
    histories = {str(read_results(directory.path.parent)[0].history) for directory in directories}
    assert len(histories) == 1


def test_format_version_1_run_directory_restores_full_state(data_root, tmp_path):
    """Release 0.1.0 wrote the archived run directory. It must never be regenerated."""
    shutil.unpack_archive(Path(__file__).with_name("run_version_1.tar.gz"), tmp_path, filter="data")
    (result,) = read_results(tmp_path)
    run_directory = RunDirectory(tmp_path, result.settings)
    assert run_directory.is_complete
    trainer = run.restore_trainer(run_directory, data_root)
    trainer.load_state_dict(run_directory.load_checkpoint())
    assert trainer.evaluate_model()["jeffreys"] == pytest.approx(
        result.history[-1]["jeffreys"], abs=0.01
    )
