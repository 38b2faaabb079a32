"""Running a training step on a GPU without Python overhead between its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from .trainer import Trainer

_WARM_UP_STEPS = 3


class CudaGraphStep:
    """Runs `_WARM_UP_STEPS` steps, then captures one step as a CUDA graph and replays it.

    With `compile_step`, the entire step is first traced and compiled. The trace contains the
    gradient penalty's second derivative as ordinary operators; `torch.compile` on the model does
    not support that derivative.
    """

    def __init__(self, trainer: Trainer, compile_step: bool) -> None:
        self._trainer, self._compile_step = trainer, compile_step
        self._run_step: Callable[[], None] = trainer.run_step
        self._call_count = 0
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        """Run one step. The current stream must not be the default, which cannot be captured."""
        # The recipe's warm-up makes its decision on the host.
        if any(getattr(term, "is_warming_up", False) for term in self._trainer.uda.regularizers):
            return self._run_step()
        self._call_count += 1
        if self._compile_step and self._call_count == 2:
            self._run_step = compile_training_step(self._trainer)
        if self._call_count <= _WARM_UP_STEPS:
            return self._run_step()
        if self._call_count == _WARM_UP_STEPS + 1:
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._run_step()
        self._graph.replay()


def compile_training_step(trainer: Trainer) -> Callable[[], None]:
    """Return a compiled equivalent of `trainer.run_step`."""
    parameters = [*trainer.model.parameters(), *trainer.uda.parameters()]

    def compute_gradients() -> list[Tensor | None]:
        loss = trainer.compute_loss()
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = dict(zip(trainable, torch.autograd.grad(loss, trainable), strict=True))
        # The fused optimizer requires each gradient to have the memory layout of its parameter.
        return [
            torch.empty_like(parameter).copy_(gradients[parameter])
            if parameter in gradients
            else None
            for parameter in parameters
        ]

    trace = make_fx(compute_gradients)()
    torch.compiler.reset()
    compiled_trace = torch.no_grad()(torch.compile(trace, dynamic=False, fullgraph=True))

    def run_step() -> None:
        # uda(loss) is inside the trace, so the adapter cannot observe the call or count the step.
        with trainer.uda.paused():
            for parameter, gradient in zip(parameters, compiled_trace(), strict=True):
                parameter.grad = gradient
            trainer.optimizer.step()
        trainer.uda.advance_step()

    return run_step
