"""Losses on a model's class probabilities for unlabelled samples."""

import torch
from torch import Tensor

from .. import validation
from ..precision import promote_to_float32


def class_confusion(
    logits: Tensor, temperature: float = 2.5, class_prior: Tensor | None = None
) -> Tensor:
    """Return the mean fraction of a class's probability mass that is confused with other classes.

    With p = softmax(logits / temperature) and C = p^T diag(1 + exp(-entropy(p))) p, the result is
    1 - mean_j (C_jj / sum_k C_jk). Confident samples thus have up to twice the weight of uncertain
    ones. Only the diagonal and the row sums of C are needed, so C is never materialized.

    Args:
        logits: shape `(n, num_classes)`.
        temperature: the softmax temperature.
        class_prior: shape `(num_classes,)`, summing to 1. It weights the mean over the classes j.

    Returns:
        A scalar in [0, 1], in float32 or wider.

    Raises:
        TypeError: if `logits` is not a floating-point tensor or `temperature` is not a number.
        ValueError: if `logits` is not a non-empty matrix, `temperature` is not finite and
            positive, or `class_prior` has another shape.

    >>> class_confusion(torch.zeros(4, 2))
    tensor(0.5000)
    """
    logits = promote_to_float32(validation.validate_matrix("logits", logits))
    log_probabilities = (
        logits / validation.validate_positive("temperature", temperature)
    ).log_softmax(dim=1)
    probabilities = log_probabilities.exp()
    certainty = 1 + (probabilities * log_probabilities).detach().sum(dim=1, keepdim=True).exp()
    # Normalize over the samples by softmax: a class whose mass underflows would give 0 / 0.
    sample_weights = (log_probabilities + certainty.log()).softmax(dim=0)
    purity = sample_weights * probabilities
    if class_prior is None:
        return 1 - purity.sum() / logits.shape[1]
    if class_prior.shape != logits.shape[1:]:
        raise ValueError(
            f"Expected class_prior of shape ({logits.shape[1]},), got {tuple(class_prior.shape)}."
        )
    return 1 - (purity * class_prior).sum()


def prediction_information(logits: Tensor) -> Tensor:
    """Return the mutual information between the input and the predicted class, in nats.

    entropy(mean_i p_i) - mean_i entropy(p_i), with p = softmax(logits).

    Args:
        logits: shape `(n, num_classes)`.

    Returns:
        A scalar in [0, log num_classes], in float32 or wider.

    Raises:
        TypeError: if `logits` is not a floating-point tensor.
        ValueError: if `logits` is not a non-empty matrix.

    >>> prediction_information(torch.tensor([[20.0, 0.0], [0.0, 20.0]]))
    tensor(0.6931)
    """
    log_probabilities = promote_to_float32(
        validation.validate_matrix("logits", logits)
    ).log_softmax(dim=1)
    log_marginal = log_probabilities.logsumexp(dim=0).log_softmax(dim=0)
    return torch.sum(log_probabilities.exp() * (log_probabilities - log_marginal), dim=1).mean()
