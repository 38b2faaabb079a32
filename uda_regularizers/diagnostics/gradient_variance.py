"""The trajectory term of Wang and Mao's theorem 5.3."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..attachment.optimizer import unwrap_optimizer
from ..functional import squared_distance


class GradientVariance:
    """Sums learning rate^2 x the variance of the model's gradient over the optimizer's steps.

    The variance is taken as half the squared difference of two successive gradients, which is
    correct while the mean gradient changes little in a step, and too high otherwise. It costs a
    copy of the gradients and never synchronizes with the device. Non-finite steps are skipped.

    Args:
        model: The model whose gradients are read.
        optimizer: The optimizer whose steps are observed.

    Raises:
        TypeError: If `optimizer` is not an optimizer.

    Attributes:
        total: The running sum, a scalar tensor.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._parameters = set(model.parameters())
        self._previous_gradients: dict[Tensor, Tensor] = {}
        self.total = torch.zeros(())
        self._handle = unwrap_optimizer(optimizer).register_step_post_hook(self._after_step)

    def remove(self) -> None:
        """Stop observing the optimizer."""
        self._handle.remove()
        self._previous_gradients = {}

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        gradients: dict[Tensor, Tensor] = {}
        for group in optimizer.param_groups:
            parameters = [
                parameter
                for parameter in group["params"]
                if parameter in self._parameters and parameter.grad is not None
            ]
            gradients |= {parameter: parameter.grad.clone() for parameter in parameters}
            if common_parameters := [
                parameter for parameter in parameters if parameter in self._previous_gradients
            ]:
                distance = squared_distance(
                    [gradients[parameter] for parameter in common_parameters],
                    [self._previous_gradients[parameter] for parameter in common_parameters],
                )
                self.total = self.total + (group["lr"] ** 2 / 2 * distance).nan_to_num(posinf=0)
        self._previous_gradients = gradients
