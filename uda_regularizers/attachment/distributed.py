"""Data parallelism: every rank computes each term on the global batch.

Ranks average their gradients, so the gradient for a rank's local samples is multiplied by the
number of ranks. After the gather, all ranks hold the same values and the unscaled gradients.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch_compat import get_active_ddp


def find_running_ddp(parameter: Tensor) -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is running, if it contains `parameter`."""
    ddp = get_active_ddp()
    if ddp is None or not any(parameter is candidate for candidate in ddp.parameters()):
        return None
    return ddp


class DataParallelGroup:
    """The ranks across which the global batch is split.

    Attributes:
        synchronize: Whether the next backward pass averages gradients (not under `no_sync`).
    """

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.size, self.rank = dist.get_world_size(process_group), dist.get_rank(process_group)
        self.synchronize = True
        self._handles: list[Any] = []

    def replicate(self, module: nn.Module) -> None:
        """Broadcast the parameters of `module` and average their gradients, as DDP does."""
        self.broadcast_parameters(module)
        for parameter in module.parameters():
            handle = parameter.register_post_accumulate_grad_hook(self._average_gradient)
            self._handles.append(handle)

    def broadcast_parameters(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            dist.broadcast(parameter.detach(), group=self.process_group, group_src=0)

    def wrap_as_dtensors(
        self, parameters: Mapping[str, nn.Parameter], mesh: Any
    ) -> dict[str, nn.Parameter]:
        """Return replicated aliases of `parameters`: an optimizer cannot mix them with DTensors."""
        from torch.distributed.tensor import DTensor

        def transfer_gradient(alias: Tensor, parameter: Tensor) -> None:
            assert parameter.grad is not None
            gradient, parameter.grad = DTensor.from_local(parameter.grad, mesh), None
            alias.grad = gradient if alias.grad is None else alias.grad + gradient

        aliases = {}
        for name, parameter in parameters.items():
            aliases[name] = nn.Parameter(DTensor.from_local(parameter.detach(), mesh))
            hook = functools.partial(transfer_gradient, aliases[name])
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
        return aliases

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def exchange_counts(self, counts: Sequence[int], device: torch.device) -> list[list[int]]:
        """Return, for each of `counts`, its value on every rank."""
        count_matrix = torch.zeros(len(counts), self.size, dtype=torch.long)
        count_matrix[:, self.rank] = torch.tensor(counts)
        count_matrix = count_matrix.to(device)
        dist.all_reduce(count_matrix, group=self.process_group)
        return count_matrix.tolist()

    def gather(self, samples: Tensor, batch_sizes: list[int]) -> Tensor:
        """Concatenate every rank's `samples`, differentiably."""
        return _Gather.apply(samples, self, batch_sizes)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the mean of each tensor over the ranks."""
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors]) / self.size
        dist.all_reduce(flat, group=self.process_group)
        chunks = flat.split_with_sizes([tensor.numel() for tensor in tensors])
        return [
            torch.empty_like(tensor).copy_(chunk.view(tensor.shape))
            for chunk, tensor in zip(chunks, tensors, strict=True)
        ]

    def _average_gradient(self, parameter: Tensor) -> None:
        # An accumulated gradient is equal on all ranks or not yet averaged, and stays correct.
        if self.synchronize and parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(self.size), group=self.process_group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, samples: Tensor, group: DataParallelGroup, sizes: list[int]) -> Tensor:
        ctx.group, ctx.sizes = group, sizes
        padded = samples.new_zeros(max(sizes), *samples.shape[1:])
        padded[: samples.shape[0]] = samples
        chunks = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(chunks, padded, group=group.process_group)
        return torch.cat([chunk[:size] for chunk, size in zip(chunks, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _SelectLocal.apply(upstream, ctx.group, ctx.sizes), None, None


class _SelectLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, samples: Tensor, group: DataParallelGroup, sizes: list[int]) -> Tensor:
        ctx.group, ctx.sizes = group, sizes
        return samples.split_with_sizes(sizes)[group.rank] * group.size

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(upstream, ctx.group, ctx.sizes), None, None
