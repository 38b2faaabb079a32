"""The settings of a fit, and the directory that stores them beside its results."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import TEMPORARY_PREFIX, write_atomically

FORMAT_VERSION = 1
MANIFEST_FILE, CHECKPOINT_FILE, REPORT_FILE = "uda.json", "checkpoint.ckpt", "report.html"


@dataclass(frozen=True)
class Settings:
    """The flags that determine a result. The defaults are those for a CPU."""

    model: str = "vit_small_patch16_224.augreg_in21k_ft_in1k"
    image_size: int = 128
    steps: int = 60
    batch_size: int = 16
    learning_rate: float = 5e-5
    method: str = "recommended"
    seed: int = 0


GPU_SETTINGS = Settings("vit_base_patch16_224.augreg_in21k_ft_in1k", 224, 1000, 32, 3e-5)


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the stored settings and input digest, or None if `directory` has none."""
    path = directory / MANIFEST_FILE
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Expected {path} to be written by `uda fit`, got {error!r}.") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"Expected {path} to have format version {FORMAT_VERSION}, got {version}. Upgrade "
            "uda-regularizers."
        )
    return dict(manifest)


def write_manifest(directory: Path, settings: Settings, digest: str) -> None:
    content = {"format_version": FORMAT_VERSION, "digest": digest}
    with write_atomically(directory / MANIFEST_FILE) as path:
        path.write_text(json.dumps(content | {"settings": dataclasses.asdict(settings)}, indent=2))


def resolve_settings(directory: Path, flags: dict[str, Any], defaults: Settings) -> Settings:
    """Complete `flags` from the fit in `directory`, or if that is empty from `defaults`.

    Raises:
        ValueError: If `directory` has other files, or a fit with other settings.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    if (manifest := read_manifest(directory)) is None:
        names = [path.name for path in directory.iterdir()] if directory.exists() else []
        if names := [name for name in names if not name.startswith(TEMPORARY_PREFIX)]:
            raise create_conflict_error(directory, f"other files, such as {names[0]!r}")
        return dataclasses.replace(defaults, **given)
    for name, value in given.items():
        if (stored := manifest["settings"][name]) != value:
            raise create_conflict_error(
                directory, f"a fit with --{name.replace('_', '-')} {stored}"
            )
    return Settings(**manifest["settings"])


def create_conflict_error(directory: Path, content: str) -> ValueError:
    return ValueError(
        f"The output directory {str(directory)!r} has {content}. Nothing was changed. Pass another "
        "--output."
    )
