"""An exponential moving average of the model's parameters."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat import BatchNorm, foreach_add_, foreach_copy_, foreach_mul_, foreach_sub
from ..precision import promote_to_float32
from ..second_order.finite_difference import swap_data
from .modes import override_attributes
from .unwrapping import gather_full_tensor, get_local_tensor, is_distributed_tensor

DEFAULT_DECAY = 0.99


class EmaTeacher(nn.Module):
    """Stores the averages as buffers, and runs the user's model with them.

    The model is not copied, because sharded and compiled modules cannot be. The teacher therefore
    uses the model's current buffers. Under FSDP2 every rank holds the unsharded averages.

    Args:
        model: The model to average.
        decay: The weight of the previous average. Step t uses at most (1 + t) / (10 + t).
    """

    _model: nn.Module

    def __init__(self, model: nn.Module, decay: float = DEFAULT_DECAY) -> None:
        super().__init__()
        self.decay = decay
        vars(self)["_model"] = model  # Not a submodule: it is excluded from `state_dict`.
        self._model_parameters = list(model.parameters())
        for index, value in enumerate(self._gather_parameters()):
            self.register_buffer(f"average_{index}", value.clone())

    def copy_model(self) -> None:
        """Restart the averages from the model's current parameters."""
        foreach_copy_(list(self.buffers()), self._gather_parameters())

    def update(self, step: Tensor, is_valid: Tensor | float = 1) -> None:
        """Average in the parameters after optimizer step `step`, unless `is_valid` is 0."""
        averages = list(self.buffers())
        differences = foreach_sub(self._gather_parameters(), averages)
        foreach_mul_(differences, (9 / (10 + step)).clamp_min(1 - self.decay) * is_valid)
        foreach_add_(averages, differences)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Run the model with the averaged parameters, without gradients.

        Every layer is in eval mode, except for batch norm, which is left to `BatchNormPolicy`.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            modules = [layer for layer in self._model.modules() if not isinstance(layer, BatchNorm)]
            stack.enter_context(override_attributes(modules, {"training": False}))
            parameters, values, shards = [], [], []
            for parameter, average in zip(self._model_parameters, self.buffers(), strict=True):
                if is_distributed_tensor(parameter):
                    shards.append((parameter, average))
                else:
                    parameters.append(parameter)
                    values.append(average.to(parameter.dtype))
            stack.enter_context(swap_data(parameters, values))
            if shards:
                stack.enter_context(self._overwrite_shards(shards))
            yield

    @contextlib.contextmanager
    def _overwrite_shards(self, shards: list[tuple[Any, Tensor]]) -> Iterator[None]:
        """FSDP2 gathers from the shards' original storage, so `swap_data` would have no effect."""
        from torch.distributed.fsdp import FSDPModule
        from torch.distributed.tensor import distribute_tensor

        local_shards = [get_local_tensor(parameter) for parameter, _ in shards]
        originals = [shard.clone() for shard in local_shards]
        averages = [
            distribute_tensor(
                average, parameter.device_mesh, parameter.placements, src_data_rank=None
            ).to_local()
            for parameter, average in shards
        ]

        def load_shards(values: list[Tensor]) -> None:
            for module in self._model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
            foreach_copy_(local_shards, values)

        load_shards(averages)
        try:
            yield
        finally:
            load_shards(originals)

    def _gather_parameters(self) -> list[Tensor]:
        return [
            promote_to_float32(gather_full_tensor(parameter.detach()))
            for parameter in self._model_parameters
        ]
