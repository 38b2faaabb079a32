"""Check the directories of `uda fit` before it trains, and match their classes."""

import collections
import hashlib
import itertools
import os
import unicodedata
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from uda_regularizers.diagnostics.embedding import MIN_SAMPLE_COUNT

from ..images import ImageError, ImageFile, SkippedFile, list_files, read_image
from ..images.listing import is_named_like_image
from .files import decode_name

_CHUNK_SIZE = 256


class Sample(NamedTuple):
    path: str
    label: int = 0
    domain: int = 0


class Inputs(NamedTuple):
    """The readable images.

    Attributes:
        target_labels: The class of each target image that is in a class directory. It is only
            for the report.
        unknown_classes: The target's directories that match no class.
        digest: A hash of the images' contents, classes and domains.
    """

    source: list[Sample]
    target: list[str]
    class_names: list[str]
    target_labels: dict[str, int]
    unknown_classes: list[str]
    skipped: list[SkippedFile]
    digest: str


def check_inputs(sources: Sequence[Path], target: Path) -> Inputs:
    """Decode every file once.

    Raises:
        ValueError: If the readable images cannot train a classifier.
    """
    for directory in (*sources, target):
        if not directory.is_dir():
            raise ValueError(f"Expected a directory of images at {str(directory)!r}, found none.")
    skipped: list[SkippedFile] = []
    hasher, class_names, samples = hashlib.sha256(), list[str](), list[Sample]()
    for domain, directory in enumerate(sources):
        files = _keep_readable_files(directory, skipped, hasher, is_source=True)
        if not files:
            raise ValueError(
                f"Expected source images as {directory}/<class>/<image>, found none that can be "
                f"read.{_describe_first(skipped)}"
            )
        names = sorted({str(file.class_name) for file in files})
        labels = _match_classes(names, class_names)
        for name in sorted(set(names) - set(labels)):
            labels[name] = len(class_names)
            class_names.append(name)
        samples += [Sample(path, labels[str(name)], domain) for path, name in files]
    if len(class_names) < 2:
        raise ValueError(
            f"Expected at least 2 class directories in {str(sources[0])!r}, got only "
            f"{class_names}. Pass the directory that directly contains the classes."
        )
    files = _keep_readable_files(target, skipped, hasher, is_source=False)
    for name, count in (("source", len(samples)), ("target", len(files))):
        if count < MIN_SAMPLE_COUNT:
            raise ValueError(
                f"Expected at least {MIN_SAMPLE_COUNT} readable {name} images, got {count}."
                f"{_describe_first(skipped)}"
            )
    names = sorted({file.class_name for file in files if file.class_name is not None})
    labels = _match_classes(names, class_names)
    return Inputs(
        samples,
        [file.path for file in files],
        list(map(decode_name, class_names)),
        {path: labels[name] for path, name in files if name is not None and name in labels},
        [decode_name(name) for name in names if name not in labels],
        skipped,
        hasher.hexdigest(),
    )


def _keep_readable_files(
    directory: Path, skipped: list[SkippedFile], hasher: "hashlib._Hash", is_source: bool
) -> list[ImageFile]:
    listing, readable_files, failures = list_files(directory), [], {}
    skipped += listing.skipped
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        chunks = itertools.batched(listing.files, _CHUNK_SIZE)
        results = (result for chunk in chunks for result in executor.map(_hash_image, chunk))
        progress = tqdm(results, "Checking images", len(listing.files), leave=False, disable=None)
        entries = []
        for file, result in zip(listing.files, progress, strict=True):
            if isinstance(result, SkippedFile):
                skipped.append(result)
                if file.class_name is not None and is_named_like_image(file.path):
                    failures[file.class_name] = result
            elif is_source and file.class_name is None:
                skipped.append(SkippedFile(file.path, "it is in no class directory"))
            else:
                entries.append((result, file))
    # By content, so that neither the target's directories nor any name affects the training.
    for digest, file in sorted(entries, key=lambda entry: entry[0]):
        hasher.update(digest + os.fsencode(file.class_name or "") + b"\0")
        readable_files.append(file)
    hasher.update(b"\0")
    for name in sorted(failures.keys() - {file.class_name for file in readable_files}):
        if is_source:
            raise ValueError(
                f"Expected a readable image of the class {name!r} in {str(directory)!r}, found "
                f"none.{_describe_first([failures[name]])}"
            )
    return readable_files


def _hash_image(file: ImageFile) -> bytes | SkippedFile:
    try:
        read_image(file.path, min_size=1)
    except ImageError as error:
        return SkippedFile(file.path, error.cause)
    with open(file.path, "rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _match_classes(names: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """Match each name exactly, or else if it differs from one class only in case or encoding."""

    def normalize_name(name: str) -> str:
        return unicodedata.normalize("NFKC", name).casefold().strip()

    exact_labels = {name: label for label, name in enumerate(class_names)}
    similar_labels = collections.defaultdict(list)
    for name, label in exact_labels.items():
        similar_labels[normalize_name(name)].append(label)
    candidates = {name: similar_labels[normalize_name(name)] for name in names}
    return {
        name: exact_labels.get(name, labels[0])
        for name, labels in candidates.items()
        if name in exact_labels or len(labels) == 1
    }


def _describe_first(skipped: Sequence[SkippedFile]) -> str:
    return "".join(f" For example, {path!r} was skipped: {cause}." for path, cause in skipped[:1])
