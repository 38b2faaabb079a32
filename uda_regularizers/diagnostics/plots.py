"""Plots of diagnoses. Requires the `plots` extra (matplotlib and scikit-learn)."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from .diagnosis import Diagnosis
from .embedding import Embedding

_PANELS = {
    "Divergence of the logits (nats)": ("kl_target_source", "kl_source_target"),
    "Error-gap indicators": ("kl_gap_indicator", "variation_gap_indicator"),
    "Domain separation": ("domain_information", "h_divergence"),
    "Label-free score": ("score",),
}


def plot_history(
    history: Mapping[int, Diagnosis], gradient_variance: Mapping[int, float] | None = None
) -> Figure:
    """Plot the diagnoses of one run against the training step.

    Args:
        history: the `Diagnosis` at each step.
        gradient_variance: `GradientVariance.total` at each step, for an additional panel.

    Returns:
        A figure with panels for the divergences, the error-gap indicators, the domain separation,
        the score and the target's predicted class fractions.

    Raises:
        ValueError: if `history` is empty.

    >>> from uda_regularizers import diagnose
    >>> batches = [torch.randn(16, 4)]
    >>> diagnosis = diagnose(torch.nn.Linear(4, 3), batches, batches)
    >>> len(plot_history({0: diagnosis, 100: diagnosis}).axes)
    5
    """
    if not history:
        raise ValueError(
            "Expected history to contain at least one diagnosis, got an empty mapping."
        )
    steps = sorted(history)
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    *panels, balance_axes, variance_axes = figure.subplots(2, 3).flat
    for axes, (title, names) in zip(panels, _PANELS.items(), strict=True):
        for name in names:
            axes.plot(steps, [getattr(history[step], name) for step in steps], ".-", label=name)
        axes.set(title=title, xlabel="step")
        axes.legend()
    balance_axes.stackplot(steps, torch.stack([history[step].target_balance for step in steps]).T)
    balance_axes.set(title="Predicted class fractions on the target", xlabel="step", ylim=(0, 1))
    if gradient_variance:
        variance_axes.plot(
            list(gradient_variance), [float(total) for total in gradient_variance.values()], ".-"
        )
        variance_axes.set(title="Sum of learning rate² × gradient variance", xlabel="step")
    else:
        variance_axes.remove()
    return figure


def plot_embedding(diagnosis: Diagnosis, max_rows: int = 1000) -> Figure:
    """Plot a t-SNE embedding of the source and target features.

    Args:
        diagnosis: the result of `diagnose`.
        max_rows: the maximum number of samples to plot per domain.

    Returns:
        A figure with one panel coloured by domain and one by class. Target samples, and source
        samples without labels, are coloured by predicted class.

    >>> from uda_regularizers import diagnose
    >>> batches = [torch.randn(16, 4)]
    >>> diagnosis = diagnose(torch.nn.Linear(4, 3), batches, batches)
    >>> len(plot_embedding(diagnosis).axes)
    2
    """
    source, target = diagnosis.source, diagnosis.target
    features = torch.cat([source.features[:max_rows], target.features[:max_rows]]).cpu().numpy()
    points = TSNE(perplexity=min(30, len(features) / 4), random_state=0).fit_transform(features)
    source_count = len(source.features[:max_rows])
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    domain_axes, class_axes = figure.subplots(1, 2)
    class_count = source.logits.shape[1]
    colour_options = {
        "cmap": "tab10" if class_count <= 10 else "turbo",
        "vmin": 0,
        "vmax": max(class_count - 1, 9),
    }
    for name, embedding, domain_points, marker in (
        ("source", source, points[:source_count], "o"),
        ("target", target, points[source_count:], "x"),
    ):
        style = {"s": 10, "marker": marker, "linewidths": 0.7, "alpha": 0.6, "label": name}
        labels = _get_classes(embedding)
        domain_axes.scatter(*domain_points.T, **style)
        class_axes.scatter(*domain_points.T, c=labels[:max_rows].cpu(), **style, **colour_options)
    domain_axes.set(title="By domain", xticks=[], yticks=[])
    class_axes.set(title="By class (predicted, for the target)", xticks=[], yticks=[])
    domain_axes.legend()
    return figure


def _get_classes(embedding: Embedding) -> torch.Tensor:
    """Return the class labels, or else the largest output's index, or the sign of a single one."""
    if embedding.labels is not None and embedding.labels.ndim == 1:
        return embedding.labels
    logits = embedding.logits
    return logits.argmax(dim=1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
