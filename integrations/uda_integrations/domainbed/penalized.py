"""The gradient penalty for upstream DomainBed algorithms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

import uda_regularizers as udar

PENALIZABLE_ALGORITHMS = (
    "ARM", "CAD", "CausIRL_CORAL", "CausIRL_MMD", "CondCAD", "CORAL", "EQRM", "GroupDRO", "IB_ERM",
    "IB_IRM", "IRM", "Mixup", "MMD", "MTL", "RDM", "RSC", "SD", "SelfReg", "VREx",
)  # fmt: skip


def create_gradient_penalty(hparams: dict[str, Any]) -> udar.GradientPenalty:
    return udar.GradientPenalty(hparams["gp_weight"], every=hparams.get("gp_every", 1))


def with_gradient_penalty(algorithm: type) -> type:
    """Add the gradient penalty to a DomainBed algorithm.

    Args:
        algorithm: Its `update` must call `backward` once, for `self.optimizer`.

    Returns:
        The subclass `<name>_GP`, whose `update` raises a `TypeError` otherwise.
    """

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        algorithm.__init__(self, *args, **kwargs)  # type: ignore[misc]
        self.uda_penalty = create_gradient_penalty(self.hparams)

    def update(self: Any, *args: Any, **kwargs: Any) -> dict[str, float]:
        with _PenalizedBackward(self) as mode:
            results = algorithm.update(self, *args, **kwargs)  # type: ignore[attr-defined]
        if not mode.was_called:
            raise _create_unsupported_error(self, "calls backward on no loss")
        return results | {name: value.item() for name, value in self.uda_penalty.metrics.items()}

    attributes = {"__init__": __init__, "update": update, "__module__": algorithm.__module__}
    return type(f"{algorithm.__name__}_GP", (algorithm,), attributes)


class _PenalizedBackward(TorchFunctionMode):
    """Within one update and one thread, `loss.backward()` starts from the penalized loss."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm, self.was_called = algorithm, False

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.backward:
            algorithm = self._algorithm
            if self.was_called or not hasattr(algorithm, "optimizer"):
                raise _create_unsupported_error(algorithm, "has several losses or optimizers")
            self.was_called = True
            groups = algorithm.optimizer.param_groups
            parameters = [parameter for group in groups for parameter in group["params"]]
            args = algorithm.uda_penalty.penalize(args[0], parameters), *args[1:]
        return function(*args, **(kwargs or {}))


def _create_unsupported_error(algorithm: Any, cause: str) -> TypeError:
    return TypeError(
        "The gradient penalty expects an update with one backward pass for self.optimizer, but "
        f"{type(algorithm).__name__.removesuffix('_GP')} {cause}."
    )
