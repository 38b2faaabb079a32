"""List the files under a directory of `[images/]<class>/.../<file>`."""

import mimetypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

_SYSTEM_NAMES = (".ds_store", "__macosx", "thumbs.db", "desktop.ini", "@eadir")


class ImageFile(NamedTuple):
    """A file, and its class directory's name, or None if it is in none."""

    path: str
    class_name: str | None = None


class SkippedFile(NamedTuple):
    path: str
    cause: str


class Listing(NamedTuple):
    files: list[ImageFile]
    skipped: list[SkippedFile]


def list_files(directory: str | Path) -> Listing:
    """Return every file in sorted order, through symbolic links, whatever its extension.

    Only the operating systems' metadata files are left out without an entry in `skipped`.
    """
    listing, root = Listing([], []), os.path.join(directory, "")
    _visit_directory(root, (), listing)
    paths = [file.path for file in listing.files]
    parents = {os.path.dirname(path.removeprefix(root)) for path in paths} - {""}
    # Office-31 and others have an `images` directory above the classes.
    has_wrapper = {parent.split(os.sep)[0].lower() for parent in parents} == {"images"}
    depth = int(has_wrapper and any(os.sep in parent for parent in parents))
    for index, path in enumerate(paths):
        names = path.removeprefix(root).split(os.sep)[depth:-1]
        listing.files[index] = ImageFile(path, sys.intern(names[0]) if names else None)
    return listing


def list_images(directory: str | Path) -> list[ImageFile]:
    """Return the files that are named like images, for data sets that must be complete.

    Raises:
        OSError: If a directory or a link cannot be read.
    """
    files, skipped = list_files(directory)
    for path, cause in skipped:
        if not os.path.basename(path).startswith("."):
            raise OSError(f"Cannot read {path!r}: {cause}.")
    return [file for file in files if is_named_like_image(file.path)]


def is_named_like_image(path: str) -> bool:
    return (mimetypes.guess_type(os.path.basename(path))[0] or "").startswith("image/")


def _visit_directory(path: str, ancestors: tuple[str, ...], listing: Listing) -> None:
    if (real_path := os.path.realpath(path)) in ancestors:
        listing.skipped.append(SkippedFile(path, "it links to a directory that contains it"))
        return
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        listing.skipped.append(SkippedFile(path, str(error.strerror)))
        return
    for name in names:
        child = os.path.join(path, name)
        if name.lower() in _SYSTEM_NAMES or name.startswith("._"):
            continue
        if name.startswith("."):
            listing.skipped.append(SkippedFile(child, "it is hidden"))
        elif os.path.isdir(child):
            _visit_directory(child, (*ancestors, real_path), listing)
        elif os.path.isfile(child):
            listing.files.append(ImageFile(child))
        else:
            listing.skipped.append(SkippedFile(child, "it is a broken link, or no regular file"))
