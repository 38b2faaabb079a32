"""Figures 2 and 3 of Wang and Mao, plotted from the stored runs that are available."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from uda_regularizers.diagnostics.plots import plot_embedding

from ..execution.run import restore_trainer
from ..execution.run_directory import Result, RunDirectory
from ..settings import format_variant

# The paper's task, and the fallback for when SVHN is missing.
_TASKS = ("svhn-mnist", "usps-mnist")


def save_figures(
    results: Sequence[Result], runs_root: Path, data_root: Path, output_directory: Path
) -> None:
    candidates = [
        result
        for result in results
        if result.settings.method in ("kl", "kl-gp", "kl-cl") and not result.settings.trial
    ]
    for task in _TASKS:
        if task_results := [result for result in candidates if result.settings.task == task]:
            break
    else:
        return
    preset = task_results[0].settings.preset
    task_results = [result for result in task_results if result.settings.preset == preset]
    default_results = [result for result in task_results if not format_variant(result.settings)]
    kl_results = [result for result in task_results if result.settings.method == "kl"]
    if default_kl_results := [result for result in kl_results if result in default_results]:
        _plot_jeffreys(default_kl_results).savefig(output_directory / "jeffreys.png")
    if subsampled_results := [
        result
        for result in kl_results
        if format_variant(result.settings).startswith("target_fraction")
    ]:
        _plot_target_fraction(subsampled_results + default_kl_results).savefig(
            output_directory / "target_data.png"
        )
    for result in default_results:
        run_directory = RunDirectory(runs_root, result.settings)
        if result.settings.seed == 0 and run_directory.checkpoint_path.exists():
            figure = plot_embedding(restore_trainer(run_directory, data_root).diagnose_model())
            figure.suptitle(f"{result.settings.method} on {task}")
            figure.savefig(output_directory / f"tsne_{result.settings.method}.png", dpi=70)


def _plot_jeffreys(results: Sequence[Result]) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    divergence_axes, error_axes = figure.subplots(1, 2)
    for settings, history, *_ in results:
        steps = [evaluation["step"] for evaluation in history]
        divergence_axes.plot(steps, [evaluation["jeffreys"] for evaluation in history], ".-")
        errors = [100 - evaluation["accuracy"] for evaluation in history]
        error_axes.plot(steps, errors, ".-", label=f"seed {settings.seed}")
    divergence_axes.set(xlabel="step", ylabel="Jeffreys' divergence (nats)", ylim=(0, None))
    error_axes.set(xlabel="step", ylabel="target error (%)", ylim=(0, None))
    error_axes.legend()
    figure.suptitle(f"KL on {results[0].settings.task}")
    return figure


def _plot_target_fraction(results: Sequence[Result]) -> Figure:
    points = [
        (result.settings.target_fraction, result.history[-1]["accuracy"]) for result in results
    ]
    fractions = sorted({fraction for fraction, _ in points})
    means = [statistics.mean(y for x, y in points if x == fraction) for fraction in fractions]
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), ".", color="grey", label="each seed")
    axes.plot(fractions, means, label="mean")
    axes.set(xscale="log", xlabel="share of the unlabelled target used", ylabel="accuracy (%)")
    axes.set_title(f"KL on {results[0].settings.task}, last step")
    axes.legend()
    return figure
