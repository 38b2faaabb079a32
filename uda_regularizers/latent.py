"""The Gaussian latent representation that KL alignment uses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import validation
from .precision import promote_to_float32

MIN_STD = 1e-4
"""Added to every learned scale, so that the standard deviation cannot underflow to zero."""


class Gaussian(NamedTuple):
    """A batch of diagonal Gaussians, with one sample from each.

    Args:
        mean: means, shape `(n, d)`.
        std: positive standard deviations, shape `(n, d)`.
        sample: the samples from which the task loss is computed, shape `(n, d)`.

    >>> mean, std, sample = Gaussian.draw(torch.zeros(4, 2), torch.zeros(4, 2))
    >>> sample.shape
    torch.Size([4, 2])
    """

    mean: Tensor
    std: Tensor
    sample: Tensor

    @classmethod
    def draw(cls, mean: Tensor, raw_scale: Tensor) -> "Gaussian":
        """Sample by reparameterization: `mean + std * noise`, with standard normal noise.

        Args:
            mean: means, shape `(n, d)`.
            raw_scale: unconstrained scales, shape `(n, d)`; `std = softplus(raw_scale) + MIN_STD`.

        Returns:
            The distributions and their samples, in float32 or wider.

        >>> Gaussian.draw(torch.zeros(1, 2), torch.zeros(1, 2)).std
        tensor([[0.6932, 0.6932]])
        """
        mean = promote_to_float32(mean)
        std = F.softplus(promote_to_float32(raw_scale)) + MIN_STD
        return cls(mean, std, torch.addcmul(mean, std, torch.randn_like(mean)))


class GaussianLatent(nn.Module):
    """A parameter-free layer that reads its input as the means and scales of diagonal Gaussians.

    It maps `(n, 2 d)` to `(n, d)`: a sample in training mode, and the mean in eval mode.

    >>> GaussianLatent().eval()(torch.tensor([[1.0, 2.0, 0.0, 0.0]]))
    tensor([[1., 2.]])
    """

    def __init__(self) -> None:
        super().__init__()
        # A submodule, so that a forward hook receives the distribution and no cache is needed.
        self.sampler = Sampler()

    def draw(self, x: Tensor) -> Gaussian:
        """Return the distributions and a sample from each, in both training and eval mode.

        Args:
            x: shape `(n, 2 d)`: d means, then d raw scales (see `Gaussian.draw`).

        Returns:
            A `Gaussian` whose fields have shape `(n, d)`, in float32 or wider.

        Raises:
            ValueError: if `x` is not a tensor with an even size in dimension 1.

        >>> GaussianLatent().draw(torch.tensor([[1.0, 2.0, 0.0, 0.0]])).mean
        tensor([[1., 2.]])
        """
        return self.sampler(*self._split_input(x))

    def forward(self, x: Tensor) -> Tensor:
        """Return a sample in training mode, and the mean in eval mode.

        Args:
            x: shape `(n, 2 d)`: d means, then d raw scales (see `Gaussian.draw`).

        Returns:
            A tensor of shape `(n, d)`, with the dtype of `x`.

        Raises:
            ValueError: if `x` is not a tensor with an even size in dimension 1.

        >>> GaussianLatent()(torch.zeros(3, 4)).shape
        torch.Size([3, 2])
        """
        return self.draw(x).sample.to(x.dtype) if self.training else self._split_input(x)[0]

    @staticmethod
    def _split_input(x: Tensor) -> tuple[Tensor, ...]:
        if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[1] % 2:
            raise ValueError(
                "Expected GaussianLatent's input to have shape (batch_size, 2 * latent_size), "
                f"got {validation.describe_value(x)}."
            )
        return x.chunk(2, dim=1)


class Sampler(nn.Module):
    """The submodule of `GaussianLatent` that calls `Gaussian.draw`."""

    def forward(self, mean: Tensor, raw_scale: Tensor) -> Gaussian:
        return Gaussian.draw(mean, raw_scale)
