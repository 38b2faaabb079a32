"""The losses of MIAN's domain discriminator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import validation
from ..precision import promote_to_float32

LOSSES = ("least_squares", "binary", "softmax")


def domain_loss(
    outputs: Tensor, domains: Tensor, loss: str = "least_squares", *, complement: bool = False
) -> Tensor:
    """Return the mean loss of a domain discriminator against one-hot domain labels.

    The discriminator minimizes this loss. The encoder minimizes it with `complement=True`.

    Args:
        outputs: unnormalized discriminator outputs, shape `(n, num_domains)`.
        domains: the domain index of each sample, shape `(n,)`.
        loss: "least_squares" (mean squared error), "binary" (binary cross-entropy with logits)
            or "softmax" (cross-entropy).
        complement: whether to use `1 - one_hot` as the labels. For "softmax" they are normalized
            to the uniform distribution over the other domains.

    Returns:
        A scalar, in float32 or wider.

    Raises:
        TypeError: if `outputs` is not a floating-point tensor or `domains` not an integer tensor.
        ValueError: if `loss` is unknown, a shape is invalid, or an index is out of range.

    >>> domain_loss(torch.tensor([[1.0, 0.0]]), torch.tensor([0]), complement=True)
    tensor(1.)
    """
    validation.validate_choice("loss", loss, LOSSES)
    outputs = promote_to_float32(validation.validate_matrix("outputs", outputs))
    validation.validate_domain_indices(domains, *outputs.shape)
    one_hot = domains[:, None] == torch.arange(outputs.shape[1], device=outputs.device)
    return compute_one_hot_loss(outputs, one_hot, loss, complement)


def compute_one_hot_loss(outputs: Tensor, one_hot: Tensor, loss: str, complement: bool) -> Tensor:
    """Return `domain_loss` for the boolean matrix `one_hot`, without validating the inputs."""
    labels = (~one_hot if complement else one_hot).to(outputs.dtype)
    if loss == "least_squares":
        return F.mse_loss(outputs, labels)
    if loss == "binary":
        return F.binary_cross_entropy_with_logits(outputs, labels)
    return F.cross_entropy(outputs, labels) / (outputs.shape[1] - 1 if complement else 1)
