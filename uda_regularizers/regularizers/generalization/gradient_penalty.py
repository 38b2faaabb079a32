"""The gradient penalty (Wang and Mao 2023, section 5.2)."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ... import validation
from ...data.random_state import is_capturing_graph
from ...functional import squared_norm
from ...models.batch_norm import freeze_running_statistics
from ...representations import Representations
from ...second_order import compute_differentiable_gradient, graph
from ...second_order.finite_difference import compute_finite_difference_penalty
from ..base import LossContext, ModelInfo, Regularizer, Term
from ..registry import register_regularizer

_INITIAL_FLOAT16_SCALE = 1024.0
_PRECISE_RADIUS, _COARSE_RADIUS = 0.001, 0.01


@register_regularizer("gp")
class GradientPenalty(Regularizer):
    """Turns the objective L into `L + weight * |dL/dw|^2`, over the model's trainable weights w.

    Args:
        weight: The factor of the squared norm.
        method: "exact" differentiates twice. "finite_difference" runs the model again at shifted
            weights, and needs `attach`.
        radius: The length of that shift. None means 0.001 on a CPU in float32 or wider, and
            otherwise 0.01, as TF32 and half precision round a smaller shift away.
        scope: "model", or "head" for the classifier's weights alone.
        every: Apply the penalty on every k-th optimizer step, with k times the weight.
        fused: Overrides whether the second-derivative formulas are compiled.

    Raises:
        ValueError: If an argument is out of range.

    >>> w = torch.ones(1, requires_grad=True)
    >>> GradientPenalty(0.5).penalize((w**2).sum(), [w]).backward()
    >>> w.grad
    tensor([6.])
    """

    needs_target = False
    transforms_loss = True
    float16_scale: Tensor

    def __init__(
        self,
        weight: float = 0.003,
        *,
        method: str = "exact",
        radius: float | None = None,
        scope: str = "model",
        every: int = 1,
        fused: bool | None = None,
    ) -> None:
        super().__init__(weight)
        self.method = validation.validate_choice("method", method, ("exact", "finite_difference"))
        self.radius = None if radius is None else validation.validate_positive("radius", radius)
        self.scope = validation.validate_choice("scope", scope, ("model", "head"))
        self.every = validation.validate_count("every", every)
        self.fused = fused
        self.register_buffer("float16_scale", torch.tensor(_INITIAL_FLOAT16_SCALE))
        self._call_count = 0

    @property
    def needs_heads(self) -> bool:
        return self.scope == "head"

    @property
    def uses_finite_difference(self) -> bool:
        """Whether the model runs a second time. For the head alone, the exact method is cheaper."""
        return self.method == "finite_difference" and self.scope == "model"

    def build(self, model: ModelInfo) -> None:
        if model.is_sharded:
            raise ValueError(
                "GradientPenalty needs the gradient of whole parameters, and FSDP shards them. "
                "Use DistributedDataParallel, or remove the penalty."
            )

    def validate_ddp(self, ddp: DistributedDataParallel) -> None:
        if ddp.static_graph or (self.uses_finite_difference and ddp.find_unused_parameters):
            option = "static_graph" if ddp.static_graph else "find_unused_parameters"
            raise RuntimeError(
                f"Under DistributedDataParallel({option}=True), {self} would let the ranks "
                f"diverge. Pass {option}=False."
            )

    def needs_replay(self, step: int) -> bool:
        return self.uses_finite_difference and self._is_penalty_step(step)

    def compute(self, batch: Representations) -> Term:
        raise TypeError(
            "GradientPenalty works on a loss and parameters, not on Representations. "
            "Write loss = penalty.penalize(loss, model.parameters())."
        )

    def transform_loss(self, loss: Tensor, context: LossContext) -> Tensor:
        if self.every > 1 and is_capturing_graph(loss.device):
            raise RuntimeError(
                f"Expected every=1 in a CUDA graph, which replays one fixed step, got {self.every}."
            )
        if not self._is_penalty_step(context.step):
            return loss
        assert context.model is not None
        modules = context.heads if self.scope == "head" else [context.model]
        parameters = [parameter for module in modules for parameter in module.parameters()]
        return self._add_penalty(loss, dict.fromkeys(parameters), context)

    def penalize(self, loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
        """Add the exact penalty without `attach`. Here `every` counts calls.

        Args:
            loss: A scalar.
            parameters: The weights whose gradient is penalized. Frozen ones are skipped.

        Returns:
            The penalized scalar loss, or `loss` itself under `no_grad`.

        Raises:
            ValueError: With `method="finite_difference"`, or if `loss` uses no parameter.
            SecondDerivativeError: If an operator has no second derivative.
        """
        validation.validate_scalar_loss(loss)
        if self.uses_finite_difference:
            raise ValueError(
                'method="finite_difference" runs the model a second time, which only attach can '
                'do. Use attach, or method="exact".'
            )
        if not torch.is_grad_enabled():
            return loss
        step, self._call_count = self._call_count, self._call_count + 1
        if not self._is_penalty_step(step):
            return loss
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters
        return self._add_penalty(loss, parameters, LossContext())

    def _is_penalty_step(self, step: int) -> bool:
        return self.is_active and step % self.every == 0

    def _add_penalty(
        self, loss: Tensor, parameters: Iterable[Tensor], context: LossContext
    ) -> Tensor:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if not (trainable and loss.requires_grad):
            raise ValueError(
                "Expected a loss with a graph and at least one trainable parameter, got "
                f"loss.requires_grad={loss.requires_grad} and {len(trainable)} trainable ones."
            )
        weight, model = self.weight * self.every, context.model
        outputs = [output for replay in context.replays for output in replay.outputs]
        nodes = graph.collect_nodes([tensor.grad_fn for tensor in (loss, *outputs)])
        graph.reject_reentrant_checkpoints(nodes)
        # The user's GradScaler does not scale the inner gradient, so it needs a separate scale.
        scale = None
        if graph.has_dtype(nodes, torch.float16):
            scale = self.float16_scale = self.float16_scale.to(loss.device)
        # Recomputing a checkpointed batch norm would update its running statistics once more.
        is_recomputed = graph.has_checkpointed_batch_norm(nodes)
        with (
            freeze_running_statistics(model)
            if model is not None and is_recomputed
            else nullcontext()
        ):
            if self.uses_finite_difference:
                radius = self.radius or _choose_radius(trainable[0], nodes)
                norm, loss = compute_finite_difference_penalty(
                    loss, trainable, context.replays, weight, radius, scale, context.average
                )
            else:
                norm = self._compute_exact_norm(loss, nodes, trainable, scale, context)
                loss = torch.add(loss, norm, alpha=weight)
        if scale is not None:
            has_overflow = ~norm.detach().isfinite()
            scale.copy_(torch.where(has_overflow, (scale / 2).clamp_min(1), scale))
        self.metrics = {"gradient_penalty": norm.detach()}
        return loss

    def _compute_exact_norm(
        self,
        loss: Tensor,
        nodes: list[object],
        parameters: list[Tensor],
        scale: Tensor | None,
        context: LossContext,
    ) -> Tensor:
        upstream = None if scale is None else scale.to(loss.dtype, copy=True).expand_as(loss)
        optional_gradients = compute_differentiable_gradient(
            loss, parameters, upstream, names=context.parameter_names, fused=self.fused, nodes=nodes
        )
        gradients = [gradient for gradient in optional_gradients if gradient is not None]
        if not gradients:
            raise ValueError("Expected the loss to depend on the parameters, but it uses none.")
        if context.average is not None:
            # The global value with the local derivative, which DDP's average makes the global one.
            pairs = zip(gradients, context.average(gradients), strict=True)
            gradients = [mean + (local - local.detach()) for local, mean in pairs]
        norm = squared_norm(gradients)
        return norm if scale is None else norm / scale.square()

    def extra_repr(self) -> str:
        return f"weight={self.weight}, method={self.method}, scope={self.scope}, every={self.every}"


def _choose_radius(parameter: Tensor, nodes: Iterable[object]) -> float:
    is_precise = parameter.is_cpu and not graph.has_dtype(nodes, torch.float16, torch.bfloat16)
    return _PRECISE_RADIUS if is_precise else _COARSE_RADIUS
