"""Weight schedules over training progress."""

import torch
from torch import Tensor


def ramp(progress: Tensor) -> Tensor:
    """Return the warm-up factor 2 / (1 + exp(-10 progress)) - 1.

    The corresponding decay schedule is `1 - ramp(progress)`.

    Args:
        progress: the completed fraction of training, of any shape; clamped to [0, 1].

    Returns:
        Factors in [0, 1), with the shape of `progress`.

    >>> ramp(torch.tensor([0.0, 0.1, 1.0]))
    tensor([0.0000, 0.4621, 0.9999])
    """
    return torch.tanh(5 * progress.clamp(0, 1))
