"""`uda fit` and `uda predict`, end to end."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from uda_integrations.cli import fit, training
from uda_integrations.cli.main import main
from uda_integrations.cli.report import judge_adaptation

from .inputs import COLOURS, read_rows, write_fit_inputs, write_images


@pytest.fixture(scope="module")
def finished_fit(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    arguments = write_fit_inputs(root)
    (root / "target" / "photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (root / "target" / "Mug" / "0.png").rename(
        root / "target" / "Mug" / os.fsdecode(b"caf\xe9.png")
    )
    main(arguments)
    return root, arguments


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_timm_alone_reproduces_the_predictions(finished_fit):
    output = finished_fit[0] / "output"
    model = timm.create_model(f"local-dir:{output}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert model.pretrained_cfg["label_names"] == list(COLOURS)
    rows = read_rows(output / "predictions.csv")
    assert len(rows) == 36
    for row in (row for row in rows if "caf" not in row["file"]):
        with Image.open(row["file"]) as image:
            probability, label = model(transform(image)[None])[0].softmax(dim=0).max(dim=0)
        assert row["class"].lstrip("'") == list(COLOURS)[label]
        assert row["class"].lstrip("'").lower() == Path(row["file"]).parent.name.lower()
        assert float(row["probability"]) == pytest.approx(probability.item(), abs=1e-5)


def test_names_stay_text_and_skipped_files_are_named(finished_fit):
    output = finished_fit[0] / "output"
    content = (output / "predictions.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbffile,class,probability")
    assert b'"\'=1+1"' in content
    assert rb"caf\xe9.png" in content
    (row,) = read_rows(output / "skipped.csv")
    assert row["file"].endswith("photo.HEIC")
    assert "format" in row["cause"]
    page = (output / "report.html").read_text("utf-8")
    assert "Möbel &lt;b&gt;" in page
    assert "<b>" not in page
    assert "on 36\n  labelled images" in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)"', page))


def test_predict_needs_only_the_model_files(finished_fit, tmp_path, capsys):
    root, path = finished_fit[0], tmp_path / "predictions.csv"
    for name in ("config.json", "model.safetensors"):
        shutil.copy(root / "output" / name, tmp_path)
    command = ["predict", str(tmp_path), "--output", str(path)]
    for _ in range(2):
        main([*command, str(root / "target")])
    assert path.read_bytes() == (root / "output" / "predictions.csv").read_bytes()
    assert "photo.HEIC" in capsys.readouterr().err
    command.append(str(root / "source" / "mug" / "1.png"))
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    assert len(read_rows(path)) == 36
    main([*command, "--overwrite"])
    assert [row["class"] for row in read_rows(path)] == ["mug"]


def test_existing_output_is_never_overwritten(finished_fit, tmp_path):
    root, arguments = finished_fit
    expected = read_files(root / "output")
    main(arguments)
    with pytest.raises(SystemExit, match="a fit with --steps 15"):
        main([*arguments, "--steps", "16"])
    with pytest.raises(SystemExit, match="a fit on other images"):
        main([*arguments, "--target", str(root / "source")])
    assert read_files(root / "output") == expected
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(SystemExit, match=r"notes\.txt"):
        main([*arguments, "--output", str(tmp_path)])
    (tmp_path / "uda.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(SystemExit, match="format version 1, got 2"):
        main([*arguments, "--output", str(tmp_path)])


@pytest.mark.parametrize("last_step", [2, 10])
def test_resumed_fit_equals_an_uninterrupted_one(finished_fit, tmp_path, monkeypatch, last_step):
    root, arguments = finished_fit
    original_step, steps = training.Classifier.training_step, []

    def fail_once(self, batch):
        steps.append(self.global_step)
        if len(steps) == last_step + 1:
            raise OSError("Simulated failure.")
        return original_step(self, batch)

    monkeypatch.setattr(training.Classifier, "training_step", fail_once)
    with pytest.raises(SystemExit, match="Simulated"):
        main([*arguments, "--output", str(tmp_path)])
    with pytest.raises(SystemExit, match="Repeat `uda fit`"):
        main(["predict", str(tmp_path), str(root / "target"), "--output", str(tmp_path / "a")])
    main([*arguments, "--output", str(tmp_path)])
    assert steps[last_step + 1 :] == list(range(last_step // 3 * 3, 15))
    assert read_files(tmp_path) == read_files(root / "output")


def test_fit_that_fails_in_its_last_phase_trains_no_step_again(finished_fit, tmp_path, monkeypatch):
    root, arguments = finished_fit
    with monkeypatch.context() as context, pytest.raises(TypeError):  # noqa: PT012
        context.setattr(fit, "render_report", None)
        main([*arguments, "--output", str(tmp_path)])
    monkeypatch.setattr(training.Classifier, "training_step", lambda *_: 1 / 0)
    main([*arguments, "--output", str(tmp_path)])
    assert read_files(tmp_path) == read_files(root / "output")


def test_target_directories_do_not_affect_the_model(finished_fit, tmp_path):
    root, arguments = finished_fit
    (tmp_path / "flat").mkdir()
    for index, path in enumerate((root / "target").glob("*/*")):
        shutil.copy(path, tmp_path / "flat" / f"{index}.png")
    main([*arguments, "--target", str(tmp_path / "flat"), "--output", str(tmp_path / "output")])
    actual, expected = (read_files(x / "output")["model.safetensors"] for x in (tmp_path, root))
    assert actual == expected


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--source", "{root}/missing", "Expected a directory"),
        ("--source", "{root}/source/mug", "no class directory"),
        ("--target", "{root}/pretrained", "at least 4 readable target images, got 0"),
        ("--model", "no_such_model", "no_such_model"),
        ("--method", "magic", "--method among"),
        ("--output", "{root}/target/model", "outside the input"),
    ],
)
def test_invalid_input_writes_nothing(finished_fit, tmp_path, flag, value, message):
    root, arguments = finished_fit
    with pytest.raises(SystemExit, match=message):
        main([*arguments, "--output", str(tmp_path / "output"), flag, value.format(root=root)])
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs 2 GPUs or none")
def test_several_sources_train_on_two_processes(tmp_path):
    arguments = write_fit_inputs(tmp_path)
    write_images(tmp_path / "second" / "MUG", COLOURS["mug"], seed=2)
    arguments += ["--source", str(tmp_path / "second"), "--method", "mian", "--devices", "2"]
    subprocess.run([sys.executable, "-m", "uda_integrations.cli", *arguments], check=True)
    assert len(read_rows(tmp_path / "output" / "predictions.csv")) == 36
    assert json.loads((tmp_path / "output" / "config.json").read_text())["num_classes"] == 3


@pytest.mark.parametrize(
    ("last_score", "accuracy", "expected"),
    [(2.3, None, "seems to"), (2.1, None, "does not seem"), (2.3, 0.85, "does not seem")],
)
def test_verdict_compares_with_the_best_unadapted_model(last_score, accuracy, expected):
    history = [
        {"score": 2.0, "is_adapted": False, "accuracy": 0.8, "labelled_count": 10},
        {"score": 2.2, "is_adapted": False, "accuracy": 0.9},
        {"score": last_score, "is_adapted": True},
    ]
    assert expected in judge_adaptation(history, accuracy)[0]
