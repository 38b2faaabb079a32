"""`uda fit`."""

import inspect
import logging
import math
import operator
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

import uda_regularizers as udar
from uda_regularizers.diagnostics.embedding import MIN_SAMPLE_COUNT

from ..lightning import Adaptation
from . import data, output
from .files import print_skipped_files, write_atomically, write_csv
from .inputs import Inputs, Sample, check_inputs
from .model import create_image_transform, create_model, export_model, fit_head, load_model
from .output import Settings
from .predict import iterate_predictions, write_predictions
from .report import measure_accuracy, render_report
from .training import Classifier, Evaluation, Monitor

_MIN_CHECKPOINT_COUNT, _MAX_CHECKPOINT_INTERVAL = 5, 200
_CPU_EVALUATION_SIZE, _GPU_EVALUATION_SIZE = 128, 1024
_MIN_PROBE_SIZE, _MIN_PROBE_SAMPLES_PER_CLASS = 400, 16
_MAX_WORKER_COUNT = 8


def run_command(
    sources: Sequence[Path],
    target: Path,
    devices: int | None,
    nodes: int,
    precision: Any,
    **flags: Any,
) -> None:
    directory: Path = flags.pop("output")
    for input_directory in (*sources, target):
        if directory.resolve().is_relative_to(input_directory.resolve()):
            raise ValueError(f"Expected --output outside the input {str(input_directory)!r}.")
    has_gpu = torch.cuda.is_available()
    defaults = output.GPU_SETTINGS if has_gpu else Settings()
    settings = output.resolve_settings(directory, flags, defaults)
    regularizers = _create_regularizers(settings.method, len(sources))
    inputs = check_inputs(sources, target)
    if (manifest := output.read_manifest(directory)) and manifest["digest"] != inputs.digest:
        raise output.create_conflict_error(directory, "a fit on other images")
    if (directory / output.REPORT_FILE).exists():
        print(f"{directory} already has the finished fit of these inputs.")
        return
    if has_gpu and precision is None:
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    fit = Fit(settings, inputs, regularizers, directory)
    try:
        fit.run(devices=devices or "auto", num_nodes=nodes, precision=precision)
    except SIGTERMException:
        raise KeyboardInterrupt from None


class Fit:
    """The model, the loaders and the steps of one run. Nothing is written before `run`."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        regularizers: list[udar.Regularizer],
        directory: Path,
    ) -> None:
        self.settings, self.inputs, self.directory = settings, inputs, directory
        self.regularizers = regularizers
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(settings.seed)
        self.model = create_model(settings.model, settings.image_size, len(inputs.class_names))
        self.size = _CPU_EVALUATION_SIZE if self.device == "cpu" else _GPU_EVALUATION_SIZE
        self.training, self.validation = data.split_source(inputs.source, self.size // 2)
        if len(self.validation) < MIN_SAMPLE_COUNT:
            self.training += self.validation
            self.validation = self.training[: self.size // 2]
        self.target = list(map(Sample, inputs.target))
        self.diagnosis: udar.Diagnosis | None = None

    def run(self, **trainer_options: Any) -> None:
        checkpoint_path = self.directory / output.CHECKPOINT_FILE
        interval = math.ceil(self.settings.steps / _MIN_CHECKPOINT_COUNT)
        interval = min(interval, _MAX_CHECKPOINT_INTERVAL)
        monitor = Monitor(checkpoint_path, interval, self._evaluate_model)
        adaptation = Adaptation(
            self._create_training_loader(self.target, "target"),
            self.regularizers,
            domains=operator.itemgetter(2),
            total_steps=self.settings.steps,
            task="multiclass",
            rebatch=False,
        )
        self.trainer = Trainer(
            accelerator=self.device,
            max_steps=self.settings.steps,
            callbacks=[adaptation, monitor],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **trainer_options,
        )
        is_resumed = checkpoint_path.exists()
        if self.trainer.is_global_zero:
            self._print_plan(is_resumed)
            output.write_manifest(self.directory, self.settings, self.inputs.digest)
        # The other ranks receive rank 0's weights.
        if self.trainer.is_global_zero and not is_resumed:
            count = _MIN_PROBE_SIZE // len(self.inputs.class_names)
            samples = data.limit_classes(self.training, max(count, _MIN_PROBE_SAMPLES_PER_CLASS))
            fit_head(self.model.to(self.device), self._create_loader(samples), len(samples))
        self.trainer.fit(
            Classifier(self.model, self.settings),
            self._create_training_loader(self.training, "source"),
            ckpt_path=checkpoint_path if is_resumed else None,
            weights_only=True,
        )
        if self.trainer.is_global_zero:
            self._write_results(monitor.history)
            checkpoint_path.unlink()

    def _print_plan(self, is_resumed: bool) -> None:
        inputs, settings = self.inputs, self.settings
        print_skipped_files(inputs.skipped)
        if inputs.unknown_classes:
            message = "These target directories match no class, so their images count as unlabelled"
            print(f"{message}: {inputs.unknown_classes}.", file=sys.stderr)
        print(
            f"{'Resuming' if is_resumed else 'Fine-tuning'} {settings.model} at "
            f"{settings.image_size} px for {settings.steps} steps, on {len(inputs.source)} source "
            f"images in {len(inputs.class_names)} classes and {len(inputs.target)} target images.",
            file=sys.stderr,
        )

    def _create_loader(
        self, samples: Sequence[Sample], sampler: data.EndlessSampler | None = None
    ) -> DataLoader[Any]:
        transform = create_image_transform(self.model, is_training=sampler is not None)
        dataset = data.ImageDataset(samples, transform, self.settings.image_size)
        # On a CPU, a worker would only take time from the model.
        core_count = 0 if self.device == "cpu" else (os.cpu_count() or 1) // 2
        worker_count = min(core_count // max(torch.cuda.device_count(), 1), _MAX_WORKER_COUNT)
        return data.create_loader(dataset, self.settings.batch_size, worker_count, sampler)

    def _create_training_loader(self, samples: Sequence[Sample], name: str) -> DataLoader[Any]:
        def get_start() -> tuple[str, int]:
            seed = f"{name} {self.settings.seed} {self.trainer.global_rank}"
            return seed, self.trainer.global_step * self.settings.batch_size

        return self._create_loader(samples, data.EndlessSampler(len(samples), get_start))

    def _diagnose_model(self) -> udar.Diagnosis:
        # The images are ordered by their hashes, so the first ones are a random subset.
        loaders = map(self._create_loader, (self.validation, self.target[: self.size]))
        return udar.diagnose(self.model, *loaders, task="multiclass")

    def _evaluate_model(self, step: int) -> Evaluation:
        self.diagnosis = self._diagnose_model()
        recipes = [item for item in self.regularizers if isinstance(item, udar.Recommended)]
        is_adapted = bool(step and self.regularizers)
        is_adapted &= all(recipe.needs_augmented_view for recipe in recipes)
        evaluation = {
            "score": self.diagnosis.score,
            "is_adapted": is_adapted,
            "description": "".join(recipe.describe().splitlines()[0] for recipe in recipes),
        }
        if not is_adapted and (paths := list(self.inputs.target_labels)[: 2 * self.size]):
            predictions = list(iterate_predictions(self.model.eval(), paths, []))
            self.model.train()
            evaluation["accuracy"] = measure_accuracy(predictions, self.inputs.target_labels)
            evaluation["labelled_count"] = len(paths)
        return evaluation

    def _write_results(self, history: list[Evaluation]) -> None:
        inputs, directory = self.inputs, self.directory
        export_model(self.model.cpu(), inputs.class_names, directory)
        skipped = list(inputs.skipped)
        # From the exported files, so that these are the predictions of `uda predict`.
        self.model = load_model(directory)
        predictions = list(iterate_predictions(self.model, sorted(inputs.target), skipped))
        write_predictions(directory / "predictions.csv", predictions, inputs.class_names)
        if skipped:
            write_csv(directory / "skipped.csv", ["file", "cause"], skipped)
        diagnosis = self.diagnosis or self._diagnose_model()
        inputs = inputs._replace(skipped=skipped)
        page, summary = render_report(self.settings, inputs, history, diagnosis, predictions)
        with write_atomically(directory / output.REPORT_FILE) as path:
            path.write_text(page, encoding="utf-8")
        print(
            f"{summary}\nWrote the model, predictions.csv and {output.REPORT_FILE} to {directory}."
        )


def _create_regularizers(method: str, source_count: int) -> list[udar.Regularizer]:
    classes = udar.get_registered_regularizers()
    if method == "none":
        return []
    if method not in classes:
        raise ValueError(f"Expected --method among {['none', *sorted(classes)]}, got {method!r}.")
    takes_sources = "num_sources" in inspect.signature(classes[method]).parameters
    options = {"num_sources": source_count} if takes_sources else {}
    return [udar.create_regularizer(method, **options)]
