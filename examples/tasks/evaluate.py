"""Run every task with every method and seed: python -m examples.tasks.evaluate

Each result is appended to a CSV file, and a repeated command runs only the missing ones.
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch

import uda_regularizers as udar

from .suites import COLUMNS, RESULTS_PATH, SEEDS, SUITES, Suite, read_results, render_table
from .training import train


def run_experiment(suite: Suite, pair: str, method: str, seed: int, data: Path) -> float:
    torch.manual_seed(seed)
    problem = suite.create_problem(data, *pair.split("-"))
    regularizers = [] if method == "source" else [udar.create_regularizer(method)]
    train(problem, regularizers)
    return problem.measure()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data directory")
    parser.add_argument("--output", type=Path, default=RESULTS_PATH)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--methods", nargs="+", help="by default, all that apply to a suite")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args(arguments)
    if not options.output.exists():
        options.output.write_text(",".join(COLUMNS) + "\n")
    for name in options.suites:
        suite = SUITES[name]
        methods = [method for method in suite.methods if method in (options.methods or [method])]
        for pair, method, seed in itertools.product(suite.pairs, methods, options.seeds):
            if (name, pair, method, seed) in read_results(options.output):
                continue
            value = run_experiment(suite, pair, method, seed, options.data)
            print(name, pair, method, seed, f"{value:.1f}", flush=True)
            with options.output.open("a", newline="") as file:
                row = name, pair, method, seed, f"{value:.2f}"
                csv.writer(file, lineterminator="\n").writerow(row)
    print(render_table(read_results(options.output)))


if __name__ == "__main__":
    main()
