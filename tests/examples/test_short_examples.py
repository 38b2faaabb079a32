import re
import shutil
import sys

import pytest
from PIL import Image

from examples import quickstart, with_huggingface, with_lightning
from examples.tasks.suites import SUITES
from examples.tasks.training import train
from tests.helpers import SHARED_DATA


def run_quickstart(monkeypatch, capsys, figure_path, *flags):
    monkeypatch.setattr(sys, "argv", ["quickstart", "--picture", str(figure_path), *flags])
    quickstart.main()
    return [float(match) for match in re.findall(r"accuracy (\S+)%", capsys.readouterr().out)]


def test_quickstart_prints_both_accuracies_and_saves_figure(monkeypatch, capsys, tmp_path):
    assert len(run_quickstart(monkeypatch, capsys, tmp_path / "a.png", "--epochs", "1")) == 2
    with Image.open(tmp_path / "a.png") as image:
        assert image.size == (1100, 300)


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["0", "1", "2"])
def test_quickstart_improves_accuracy_by_15_points(monkeypatch, capsys, tmp_path, seed):
    source_only_accuracy, adapted_accuracy = run_quickstart(
        monkeypatch, capsys, tmp_path / "a.png", "--seed", seed
    )
    assert adapted_accuracy >= source_only_accuracy + 15


@pytest.mark.parametrize("example", [with_lightning, with_huggingface])
def test_trainer_examples_exceed_chance_accuracy(example, tmp_path):
    assert example.main(epochs=6, output_directory=str(tmp_path)) > 0.15


@pytest.mark.parametrize(
    ("name", "archive"),
    [("gas", "gas"), ("har", "har"), ("chase", "retina"), ("life", "cmapss"), ("angle", None),
     ("multilabel", None)],
)  # fmt: skip
def test_task_example_trains_on_its_real_data(real_digits, name, archive):
    if archive is not None:
        shutil.unpack_archive(SHARED_DATA / f"{archive}.tar.xz", real_digits, filter="data")
    suite = SUITES[name]
    problem = suite.create_problem(real_digits, *suite.pairs[0].split("-"))
    assert train(problem._replace(step_count=25)).step == 25
    assert 0 <= problem.measure() <= 125
