"""Run the manual's shell commands, with flags appended that make them short.

The exceptions would install packages or repeat the test suite. `test_package.py` installs the
wheel, and `test_short_examples.py` runs the quickstart.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from examples.pipeline import cli as pipeline
from tests.cli.inputs import read_rows, write_fit_inputs
from tests.examples.helpers import SHORT_RUN_FLAGS
from tests.helpers import ROOT
from uda_integrations.cli.main import main

from .pages import PAGES, read_blocks

COMMANDS = list(
    dict.fromkeys(
        tuple(words)
        for page in PAGES
        for block in read_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if (words := shlex.split(line, comments=True))
    )
)


def select_commands(program):
    return [list(command[1:]) for command in COMMANDS if command[0] == program]


def test_other_commands_name_existing_extras_and_scripts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for program, *arguments in COMMANDS:
        if program == "pip":
            assert re.fullmatch(r"\.\[(\w+)]", arguments[1])[1] in project["optional-dependencies"]
        elif program not in ("uda", "python", "uda-domainbed", "export"):
            assert os.access(ROOT / program, os.X_OK)


def test_uda_commands(tmp_path, monkeypatch):
    short_flags = write_fit_inputs(tmp_path)[5:-2]
    monkeypatch.chdir(tmp_path)
    for name, path in (
        ("source", "photos/studio"),
        ("target", "photos/field"),
        ("target", "new_photos"),
    ):
        shutil.copytree(name, path)
    for arguments in select_commands("uda"):
        main(arguments + short_flags * (arguments[0] == "fit"))
    assert len(read_rows(tmp_path / "predictions.csv")) == 36


@pytest.mark.parametrize("arguments", select_commands("python"), ids=" ".join)
def test_pipeline_commands(real_digits, tmp_path, capsys, arguments):
    assert arguments[:2] == ["-m", "examples.pipeline"]
    flags = ["--data", str(real_digits), "--runs", str(tmp_path), "--tasks", "usps-mnist"]
    pipeline.main([*arguments[2:], *flags, "--methods", "erm", *SHORT_RUN_FLAGS])
    assert "| usps-mnist | erm |" in capsys.readouterr().out


def test_domainbed_commands(tmp_path):
    pytest.importorskip("domainbed", reason="needs a DomainBed checkout on PYTHONPATH")
    pytest.importorskip("wilds", reason="DomainBed needs wilds")
    short_flags = ["--datasets", "Debug28:0:2", "--steps", "2", "--hparams", '{"batch_size": 4}']
    for arguments in select_commands("uda-domainbed"):
        command = [sys.executable, "-m", "uda_integrations.domainbed", *arguments]
        command += short_flags * (arguments[0] == "sweep")
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert re.search(r"KL +X +\d+\.\d", output)
