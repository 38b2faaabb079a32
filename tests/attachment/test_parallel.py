"""Data-parallel training on two gloo ranks under `torchrun`, compared with a single process."""

import json

import pytest

import uda_regularizers as udar
from tests.helpers import run_distributed
from tests.tasks.problems import TASK_NAMES

from .ranks import CASES, MODES, TASK_MODES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    output = run_distributed("tests.attachment.ranks", tmp_path_factory.mktemp("checkpoints"))
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recipe", CASES)
def test_two_ranks_match_single_process(results, recipe, mode):
    result = results[f"{recipe} {mode}"]
    if mode == "fsdp" and any(
        isinstance(regularizer, udar.GradientPenalty) for regularizer in CASES[recipe]()
    ):
        assert "FSDP shards them" in result
    else:
        assert result == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("mode", TASK_MODES)
@pytest.mark.parametrize("task", TASK_NAMES)
def test_each_task_matches_single_process(results, task, mode):
    assert results[f"{task} {mode}"] == pytest.approx(0, abs=1e-9)


def test_ddp_options_match_single_process_or_raise(results):
    assert "static_graph=False" in results["static_graph"]
    assert results["static_graph_with_task_inference"] == pytest.approx(0, abs=1e-9)
    assert results["find_unused"] == pytest.approx(0, abs=1e-9)


def test_lightning_ranks_have_equal_parameters(results):
    assert results["lightning"] == 0


def test_lightning_resumes_under_fsdp2(results):
    assert results["lightning_fsdp_resume"] == [6, 0]
