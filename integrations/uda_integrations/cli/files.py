"""Write files atomically, and keep users' names as text in them."""

import contextlib
import csv
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..images import SkippedFile

TEMPORARY_PREFIX = ".uda-partial-"
# With the byte-order mark, by which spreadsheets recognize UTF-8.
CSV_ENCODING = "utf-8-sig"
_FORMULA_PREFIXES = ("=", "+", "-", "@")


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}.tmp")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def decode_name(name: str) -> str:
    r"""Return a file name as valid text, with each byte that is not UTF-8 written like `\xe9`."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def format_cell(text: str) -> str:
    """Return `text`, after an apostrophe if a spreadsheet would take it for a formula."""
    return "'" * text.lstrip().startswith(_FORMULA_PREFIXES) + decode_name(text)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding=CSV_ENCODING) as file,
    ):
        csv.writer(file).writerow(columns)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [format_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )


def print_skipped_files(skipped: Iterable[SkippedFile]) -> None:
    for path, cause in skipped:
        print(f"Skipped {decode_name(path)!r}: {cause}.", file=sys.stderr)
