"""Fixtures that time functions within one run and print a summary table of the ratios."""

import os
import statistics
import time
from pathlib import Path

import pytest
import torch

_TABLE_ROWS = []


def _measure_seconds(function, repeats):
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


@pytest.fixture
def benchmark_interleaved(benchmark):
    """Return a function that maps `name=callable` arguments to their median times in seconds.

    The callables are interleaved, so that drift in machine speed affects all of them equally.
    """

    def measure_medians(rounds=7, **functions):
        repeats = {}
        for name, function in functions.items():
            _measure_seconds(function, 2 if torch.cuda.is_initialized() else 1)
            repeats[name] = max(1, min(200, int(0.05 / _measure_seconds(function, 1))))
        times = {name: [] for name in functions}

        def run_round():
            for name, function in functions.items():
                times[name].append(_measure_seconds(function, repeats[name]))

        benchmark.pedantic(run_round, rounds=rounds)
        medians = {name: statistics.median(values) for name, values in times.items()}
        benchmark.extra_info.update(medians)
        return medians

    return measure_medians


@pytest.fixture
def report_result(request):
    """Return a function that adds a table row. A missed target is marked but fails no test."""

    def add_table_row(label, value, at_least=None, at_most=None, note=""):
        target, status = "", ""
        if at_least is not None or at_most is not None:
            target = f"<= {at_most}" if at_least is None else f">= {at_least}"
            status = "met" if (at_least or 0) <= value <= (at_most or value) else "MISSED"
        _TABLE_ROWS.append(f"| {label} | {value:.3g} | {target} | {status} | {note} |")

    return add_table_row


def pytest_terminal_summary(terminalreporter):
    if _TABLE_ROWS:
        device_name = torch.cuda.get_device_name() if torch.cuda.is_initialized() else "the CPU"
        title = f"Ratios on {device_name}, torch {torch.__version__}"
        lines = ["| Workload | Result | Target | | |", "| --- " * 5 + "|", *_TABLE_ROWS]
        terminalreporter.section(title)
        terminalreporter.write_line("\n".join(lines))
        if path := os.environ.get("UDA_BENCHMARK_TABLE"):
            Path(path).write_text("\n".join([f"# {title}", "", *lines, ""]), encoding="utf-8")
