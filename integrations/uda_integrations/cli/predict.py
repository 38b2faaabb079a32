"""`uda predict`."""

import csv
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..images import ImageError, SkippedFile, list_files, read_image
from .files import CSV_ENCODING, format_cell, print_skipped_files, write_csv
from .model import create_image_transform, load_model

COLUMNS = ["file", "class", "probability"]
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 32, 256


class Prediction(NamedTuple):
    path: str
    label: int
    probability: float


def run_command(
    model_directory: Path, images: Sequence[Path], output: Path, overwrite: bool
) -> None:
    paths, skipped = _list_inputs(images)
    if output.is_dir():
        raise ValueError(f"Expected --output to name a file, got the directory {str(output)!r}.")
    if output.exists() and not overwrite:
        _reject_other_content(output, paths)
    # A repeated command may find its own output among the images.
    paths = [path for path in paths if os.path.abspath(path) != os.path.abspath(output)]
    model = load_model(model_directory)
    predictions = iterate_predictions(model, paths, skipped)
    try:
        if (first := next(predictions, None)) is None:
            raise ValueError(f"Expected a readable image in {list(map(str, images))}, found none.")
        class_names = model.pretrained_cfg["label_names"]
        write_predictions(output, itertools.chain([first], predictions), class_names)
    finally:
        print_skipped_files(skipped)
    print(f"Wrote {output}. Skipped files: {len(skipped)}.", file=sys.stderr)


def iterate_predictions(
    model: Any, paths: Sequence[str], skipped: list[SkippedFile]
) -> Iterator[Prediction]:
    """Predict in order, and append each unreadable file to `skipped`."""
    # The threads stop at uint8 arrays, and the device normalizes a whole batch.
    transform = create_image_transform(model, use_prefetcher=True)
    device = next(model.parameters()).device
    mean, std = (
        255 * torch.tensor(model.pretrained_cfg[name], device=device)[:, None, None]
        for name in ("mean", "std")
    )
    image_size = max(model.pretrained_cfg["input_size"][1:])

    def load_image(path: str) -> Tensor | SkippedFile:
        try:
            return torch.as_tensor(transform(read_image(path, image_size)))
        except ImageError as error:
            return SkippedFile(path, error.cause)

    batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE
    with (
        ThreadPoolExecutor(os.cpu_count()) as executor,
        tqdm(desc="Predicting", total=len(paths), unit="image", leave=False, disable=None) as bar,
    ):
        chunks = itertools.batched(paths, batch_size)
        batches = (zip(chunk, executor.map(load_image, chunk), strict=True) for chunk in chunks)
        if device.type != "cpu":
            # The next batch is decoded while the device computes.
            batches = (
                batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])) if batch
            )
        for batch in batches:
            results = dict(batch)
            skipped += [item for item in results.values() if isinstance(item, SkippedFile)]
            inputs = {path: item for path, item in results.items() if isinstance(item, Tensor)}
            if inputs:
                with torch.inference_mode():
                    logits = model((torch.stack(list(inputs.values())).to(device) - mean) / std)
                probabilities, labels = logits.softmax(dim=1).max(dim=1)
                yield from map(Prediction, inputs, labels.tolist(), probabilities.tolist())
            bar.update(len(results))


def write_predictions(
    path: Path, predictions: Iterable[Prediction], class_names: Sequence[str]
) -> None:
    rows = ((file, class_names[label], round(value, 6)) for file, label, value in predictions)
    write_csv(path, COLUMNS, rows)


def _list_inputs(images: Sequence[Path]) -> tuple[list[str], list[SkippedFile]]:
    paths, skipped = [], []
    for path in images:
        if path.is_dir():
            listing = list_files(path)
            paths += [file.path for file in listing.files]
            skipped += listing.skipped
        elif path.is_file():
            paths.append(str(path))
        else:
            raise ValueError(f"Expected an image or a directory at {str(path)!r}, found none.")
    return list(dict.fromkeys(paths)), skipped


def _reject_other_content(output: Path, paths: Sequence[str]) -> None:
    """Raise unless `output` has only predictions for files among `paths`."""
    cells = set(map(format_cell, paths))
    with output.open(newline="", encoding=CSV_ENCODING, errors="replace") as file:
        header = file.readline(100).strip()
        is_replaceable = header in ("", ",".join(COLUMNS))
        if is_replaceable and all(row[0] in cells for row in csv.reader(file) if row):
            return
    raise ValueError(
        f"{str(output)!r} has other content than predictions for these images. Nothing was "
        "changed. Pass another --output, or --overwrite."
    )
