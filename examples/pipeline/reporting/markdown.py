"""Markdown table formatting, and replacement of the marked tables in a page."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence

_MARKED_TABLE_PATTERN = re.compile(r"<!-- table: (.+?) -->.*?<!-- end -->", re.DOTALL)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[cell.replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def format_measured_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table without its empty rows and columns. The first column has the labels."""
    rows = [row for row in rows if any(row[1:])]
    indices = [index for index in range(len(header)) if not index or any(x[index] for x in rows)]
    return format_table([header[x] for x in indices], ([row[x] for x in indices] for row in rows))


def format_number(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.1f}"


def format_mean_with_error(values: Sequence[float], sign: str = "") -> str:
    """Format the mean and its standard error. The error is omitted for a single value."""
    if len(values) < 2:
        return format_number(values[0] if values else None, sign)
    error = statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):{sign}.1f} ±{error:.1f}"


def replace_marked_tables(text: str, render_table: Callable[[str], str]) -> str:
    """Put `render_table(marker)` between each `<!-- table: marker -->` and its `<!-- end -->`."""
    return _MARKED_TABLE_PATTERN.sub(
        lambda match: f"<!-- table: {match[1]} -->\n{render_table(match[1])}\n<!-- end -->", text
    )
