"""Adapt an image classifier to unlabelled images, and predict with it."""

import argparse
import importlib
import math
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

_EXTRA_MODULES = ("timm", "torchvision", "lightning", "PIL", "numpy", "matplotlib", "sklearn")


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_build_parser().parse_args(argv))
    command = options.pop("command")
    # The reader has its own limit.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    try:
        # Imported late, so that --help and argument errors do not wait for torch.
        importlib.import_module(f"{__package__}.{command}").run_command(**options)
    except ModuleNotFoundError as error:
        if error.name not in (*_EXTRA_MODULES, "tqdm", "safetensors"):
            raise
        sys.exit(f"error: {error}. Install it with: pip install 'uda-regularizers[cli]'")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to continue.")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _parse_rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("uda", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    fit = commands.add_parser(
        "fit",
        help="fine-tune a pretrained model on the source, and adapt it to the target",
        epilog="The defaults of the model, the sizes and the steps depend on whether a GPU is "
        "present. Repeat an interrupted command to resume it.",
    )
    add = fit.add_argument
    add("--source", type=Path, nargs="+", action="extend", required=True, metavar="DIR",
        dest="sources", help="<class>/<image> files, one directory for each domain")  # fmt: skip
    add("--target", type=Path, required=True, metavar="DIR", help="images, labelled or not")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add("--model", metavar="NAME", help="a pretrained timm model, or local-dir:DIR")
    add("--image-size", type=_parse_count, metavar="N")
    add("--steps", type=_parse_count, metavar="N", help="optimizer steps")
    add("--batch-size", type=_parse_count, metavar="N", help="for each domain and device")
    add("--learning-rate", type=_parse_rate, metavar="X", help="the backbone's peak rate")
    add("--method", metavar="NAME", help="a registered regularizer, or 'none' for source only")
    add("--seed", type=int, metavar="N")
    add("--devices", type=_parse_count, metavar="N", help="for each machine (default: all GPUs)")
    add("--nodes", type=_parse_count, default=1, metavar="N", help="the number of machines")
    add("--precision", metavar="NAME", help="Lightning's (default: mixed on a GPU)")

    add = commands.add_parser("predict", help="write each image's class to a CSV file").add_argument
    add("model_directory", type=Path, metavar="MODEL_DIR", help="the output of `uda fit`")
    add("images", type=Path, nargs="+", metavar="IMAGES", help="files or directories")
    add("--output", type=Path, default=Path("predictions.csv"), metavar="FILE")
    add("--overwrite", action="store_true", help="replace FILE even if it lists other images")
    return parser
