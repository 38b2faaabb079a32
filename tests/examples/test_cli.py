"""The command-line interface, end to end."""

import json

import pytest

from examples.pipeline.cli import main
from examples.pipeline.execution.run_directory import read_results
from tests.helpers import run_distributed

from .helpers import SHORT_RUN_FLAGS


def test_train_stores_settings_separately_and_skips_completed_runs(data_root, tmp_path, capsys):
    command = ["train", "--tasks", "svhn-synth", "--methods", "erm", "kl-cl", "--trials", "1"]
    command += ["--data", str(data_root), "--runs", str(tmp_path), *SHORT_RUN_FLAGS]
    main(command)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/result.json")}
    main([*command, "rate=0.01"])
    main(command)
    assert len(modification_times) == 3
    assert len(read_results(tmp_path)) == 6
    assert all(path.stat().st_mtime_ns == mtime_ns for path, mtime_ns in modification_times.items())
    assert "| last | label-free | oracle |" in capsys.readouterr().out


def test_reproduce_skips_missing_datasets(real_digits, tmp_path, capsys):
    task_flags = ["--tasks", "usps-mnist", "visda17-synthetic-real", "--methods", "kl"]
    directory_flags = ["--data", str(real_digits), "--runs", str(tmp_path)]
    main(["reproduce", "wang-mao", "--preset", "paper", *task_flags, *directory_flags,
          *SHORT_RUN_FLAGS, "network=tiny_digit", "latent=8", "target_fraction=1",
          "evaluations=1"])  # fmt: skip
    captured = capsys.readouterr()
    assert "visda17-synthetic-real is not run. Expected" in captured.err
    assert "| usps-mnist | kl |" in captured.out


def test_stored_run_on_custom_directories_is_reported(data_root, tmp_path):
    flags = ["--data", str(data_root), "--runs", str(tmp_path)]
    main(["train", "--tasks", "svhn-synth", "--methods", "erm", *flags, *SHORT_RUN_FLAGS])
    (path,) = tmp_path.glob("*/result.json")
    result = json.loads(path.read_text())
    result["settings"] |= {"task": "folders", "folders": ["a", "b"], "folders_digest": "0f"}
    path.write_text(json.dumps(result))
    main(["report", *flags])
    assert "cpu,folders,erm" in (tmp_path / "report" / "other.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "mnist"], "Expected a task like"),
        (["--tasks", "svhn-synth", "--set", "rows=0"], "rows to be finite and at least 1"),
        (["--tasks", "svhn-synth", "--set", "row=4"], "a name among"),
        (["--tasks", "svhn-synth", "--set", "rate=fast"], "rate to be float"),
        ([], "use `uda fit`"),
    ],
)
def test_invalid_arguments_exit_without_writing_runs(data_root, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["train", "--data", str(data_root), "--runs", str(tmp_path), *flags])
    assert not list(tmp_path.iterdir())


def test_train_prints_results_under_torchrun(data_root, tmp_path):
    flags = ["--tasks", "svhn-synth", "--methods", "kl", "--data", data_root, "--runs", tmp_path]
    assert "| svhn-synth | kl |" in run_distributed(
        "examples.pipeline", "train", *flags, *SHORT_RUN_FLAGS
    )
