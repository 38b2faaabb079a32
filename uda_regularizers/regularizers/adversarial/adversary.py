"""The base class of the methods with a discriminator or a critic."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import validation
from ...precision import disable_autocast
from ...representations import Representations
from ..base import ModelInfo, Regularizer

DEFAULT_RAMP_STEPS = 1000


class MLP(nn.Module):
    """Linear layers with ReLU between them, whose parameters can be treated as constants."""

    def __init__(self, num_features: int, hidden_sizes: Sequence[int], num_outputs: int) -> None:
        super().__init__()
        self.num_features = validation.validate_count("num_features", num_features)
        sizes = [num_features, *hidden_sizes, num_outputs]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))

    def forward(self, x: Tensor, *, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach `x` but not the parameters."""
        return self._run_layers(x, frozen)[-1]

    def compute_input_gradient(self, x: Tensor) -> Tensor:
        """Return the gradient of the single output for each sample, in first-order operations."""
        with torch.no_grad():
            hidden = self._run_layers(x, frozen=True)[:-1]
        weights = [next(layer.parameters()) for layer in self.layers]
        gradient = weights.pop().expand(x.shape[0], -1)
        with disable_autocast(x):
            for output, weight in zip(hidden[::-1], weights[::-1], strict=True):
                gradient = (gradient * (output > 0)) @ weight
        return gradient

    def _run_layers(self, x: Tensor, frozen: bool) -> list[Tensor]:
        if x.shape[1] != self.num_features:
            raise ValueError(f"Expected {self.num_features} features, got {x.shape[1]}.")
        outputs: list[Tensor] = []
        with disable_autocast(x):
            for layer in self.layers:
                weight, bias = (value.detach() if frozen else value for value in layer.parameters())
                x = outputs[-1].relu() if outputs else x.to(weight.dtype)
                outputs.append(F.linear(x, weight, bias))
        return outputs


class Adversary(Regularizer):
    """A network that learns to distinguish the domains, and the encoder's loss against it.

    The returned loss is the sum of the network's, on detached features, and the encoder's, with
    the network held constant. One backward pass and one optimizer therefore train both.
    """

    def __init__(
        self,
        weight: float,
        num_outputs: int,
        num_features: int | None,
        hidden_sizes: Sequence[int],
        ramp_steps: int | None,
    ) -> None:
        super().__init__(weight)
        self.hidden_sizes = [
            validation.validate_count(f"hidden_sizes[{index}]", size)
            for index, size in enumerate(hidden_sizes)
        ]
        self.ramp_steps = (
            None if ramp_steps is None else validation.validate_count("ramp_steps", ramp_steps)
        )
        self._num_outputs = num_outputs
        self.network = (
            None if num_features is None else MLP(num_features, self.hidden_sizes, num_outputs)
        )

    def build(self, model: ModelInfo) -> None:
        if self.network is None:
            self.network = MLP(model.num_features, self.hidden_sizes, self._num_outputs)
        elif self.network.num_features != model.num_features:
            raise ValueError(
                f"Expected num_features={model.num_features}, the size of the head's input, "
                f"got {self.network.num_features}."
            )

    def get_network(self) -> MLP:
        if self.network is None:
            raise ValueError(
                "Expected num_features, got None. Without attach, write "
                f"{type(self).__name__}(weight, num_features=...)."
            )
        return self.network

    def combine_adversarial_losses(
        self, batch: Representations, network_loss: Tensor, encoder_loss: Tensor
    ) -> Tensor:
        ramp = batch.compute_ramp(self.ramp_steps, DEFAULT_RAMP_STEPS)
        return torch.add(
            network_loss, encoder_loss if ramp is None else encoder_loss * ramp, alpha=self.weight
        )
