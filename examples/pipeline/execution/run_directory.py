"""Run directories: `checkpoint.pt` stores a run's state, and `result.json` marks it complete."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from uda_integrations.cli.files import write_atomically

from ..settings import Settings

FORMAT_VERSION = 3
# The settings that version 1 or 2 lacks, with the values that its runs had.
_IMPLICIT_SETTINGS = {
    "forward": "joint",
    "batch_norm": "auto",
    "frozen_hidden_size": 0,
    "class_fraction": 1.0,
    "rare_class": False,
    "unknown_fraction": 0.0,
    "target_stream": "",
    "paired": False,
}

Evaluation = dict[str, float]
"""The `step`, the target's `accuracy` (held-out split) and `oracle` accuracy (training split),
the `auroc` of rejecting unknown classes if it has any, and the diagnostic metrics."""


class Result(NamedTuple):
    settings: Settings
    history: list[Evaluation]
    seconds: float
    device: str


class RunDirectory:
    """One run's files. The name includes a hash of all settings, so runs never collide."""

    def __init__(self, runs_root: Path, settings: Settings) -> None:
        self.settings = settings
        # Omitting the implicit values keeps the names of older directories.
        values = {
            name: value
            for name, value in dataclasses.asdict(settings).items()
            if (name, value) not in _IMPLICIT_SETTINGS.items()
        }
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
        name = f"{settings.task}_{settings.method}_{settings.seed}_{digest.hexdigest()[:12]}"
        self.path = runs_root / name

    @property
    def is_complete(self) -> bool:
        return (self.path / "result.json").exists()

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.pt"

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with write_atomically(self.checkpoint_path) as temporary_path:
            torch.save({"format_version": FORMAT_VERSION, **state}, temporary_path)

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint_path.exists():
            return None
        state = torch.load(self.checkpoint_path, "cpu", weights_only=True)
        return _validate_format_version(state, self.checkpoint_path)

    def save_result(self, result: Result) -> None:
        content = result._asdict() | {"settings": dataclasses.asdict(result.settings)}
        with write_atomically(self.path / "result.json") as temporary_path:
            temporary_path.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))


def read_result(directory: Path) -> Result:
    path = directory / "result.json"
    content = _validate_format_version(json.loads(path.read_text()), path)
    settings = _IMPLICIT_SETTINGS | content["settings"]
    settings["folders"] = tuple(settings["folders"])
    return Result(Settings(**settings), content["history"], content["seconds"], content["device"])


def read_results(runs_root: Path) -> list[Result]:
    return [read_result(path.parent) for path in sorted(runs_root.glob("*/result.json"))]


def _validate_format_version(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if content.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"Expected {path} to have format version {FORMAT_VERSION} or lower, got "
            f"{content.get('format_version')}. Use the release that wrote it, or a later one."
        )
    return content
