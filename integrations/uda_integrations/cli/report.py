"""The self-contained HTML report of a fit."""

import base64
import collections
import heapq
import io
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import uda_regularizers as udar
from uda_regularizers.diagnostics.plots import plot_embedding

from ..images import read_image
from .files import decode_name
from .inputs import Inputs
from .output import Settings
from .predict import Prediction
from .training import Evaluation

_UNCERTAIN_COUNT, _THUMBNAIL_SIZE, _MAX_SKIPPED_COUNT = 18, 144, 100
# Smaller differences are within the noise of a few hundred images.
_MIN_SCORE_GAIN, _MIN_ACCURACY_GAIN = 0.02, 0.005
_NOT_HELPED = "Adaptation does not seem to have helped."


def measure_accuracy(predictions: Sequence[Prediction], labels: Mapping[str, int]) -> float | None:
    hits = [label == labels[path] for path, label, _ in predictions if path in labels]
    return statistics.fmean(hits) if hits else None


def judge_adaptation(history: Sequence[Evaluation], accuracy: float | None) -> tuple[str, str]:
    """Return a verdict and its reason. `accuracy` is on the images of the first evaluation."""
    if not history[-1]["is_adapted"]:
        return "The model was not adapted.", "It was trained on the source alone."
    unadapted = [entry for entry in history if not entry["is_adapted"]]
    if accuracy is not None:
        baseline = max(entry["accuracy"] for entry in unadapted)
        has_helped = accuracy > baseline + _MIN_ACCURACY_GAIN
        reason = (
            f"On {history[0]['labelled_count']} labelled target images, accuracy went from "
            f"{baseline:.1%} at best before adaptation to {accuracy:.1%}."
        )
    else:
        baseline = max(entry["score"] for entry in unadapted)
        has_helped = history[-1]["score"] > baseline + _MIN_SCORE_GAIN
        reason = (
            f"The label-free score went from {baseline:.2f} before adaptation to "
            f"{history[-1]['score']:.2f}. It cannot see classes that were matched wrongly."
        )
    return "Adaptation seems to have helped." if has_helped else _NOT_HELPED, reason


def render_report(
    settings: Settings,
    inputs: Inputs,
    history: Sequence[Evaluation],
    diagnosis: udar.Diagnosis,
    predictions: Sequence[Prediction],
) -> tuple[str, str]:
    """Return the page, and its summary as plain text."""
    labels = inputs.target_labels
    first_labels = dict(list(labels.items())[: history[0].get("labelled_count", 0)])
    verdict, reason = judge_adaptation(history, measure_accuracy(predictions, first_labels))
    accuracy = measure_accuracy(predictions, labels)
    source_counts = collections.Counter(sample.label for sample in inputs.source)
    target_counts = collections.Counter(prediction.label for prediction in predictions)
    hit_counts = collections.Counter(x.label for x in predictions if labels.get(x.path) == x.label)
    label_counts = collections.Counter(labels.values())
    classes = [
        {
            "name": name,
            "source": source_counts[label] / len(inputs.source),
            "target": target_counts[label] / len(predictions),
            "accuracy": hit_counts[label] / label_counts[label] if label_counts[label] else None,
        }
        for label, name in enumerate(inputs.class_names)
    ]
    uncertain = heapq.nsmallest(_UNCERTAIN_COUNT, predictions, key=lambda item: item.probability)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "name": decode_name,
        "percent": "{:.1%}".format,
        "thumbnail": _encode_thumbnail,
    }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        settings=settings,
        inputs=inputs,
        verdict=verdict,
        reason=reason,
        description=history[-1]["description"],
        accuracy=accuracy,
        source_accuracy=diagnosis.source_accuracy,
        classes=classes,
        uncertain=uncertain,
        max_skipped_count=_MAX_SKIPPED_COUNT,
        score_figure=_encode_figure(_plot_scores(history)),
        embedding_figure=_encode_figure(plot_embedding(diagnosis)),
    )
    accuracy_line = "" if accuracy is None else f"\nTarget accuracy: {accuracy:.1%}."
    return page, f"{verdict} {reason}{accuracy_line}"


def _plot_scores(history: Sequence[Evaluation]) -> Figure:
    figure = Figure(figsize=(11, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(*([entry[key] for entry in history] for key in ("step", "score")), color="grey")
    for is_adapted, name in ((False, "source only"), (True, "adapting")):
        entries = [entry for entry in history if entry["is_adapted"] == is_adapted]
        axes.plot(
            *([entry[key] for entry in entries] for key in ("step", "score")), "o", label=name
        )
    axes.set(xlabel="step", ylabel="label-free score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _encode_figure(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encode_thumbnail(path: str) -> str:
    """Encode the pixels alone, without the file's metadata."""
    image = read_image(path, _THUMBNAIL_SIZE)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()
    image.save(buffer := io.BytesIO(), format="JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
