"""Register the regularizers' parameters with the user's optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models.unwrapping import get_local_tensor, is_distributed_tensor, reject_flattened_parameters
from ..validation import describe_value

type ParameterState = dict[str, Any]


def unwrap_optimizer(optimizer: object) -> Optimizer:
    """Return the optimizer inside Accelerate's, Lightning's or timm's wrapper."""
    reject_flattened_parameters(optimizer)
    for name in ("optimizer", "_base_optimizer"):
        if isinstance(getattr(optimizer, name, None), Optimizer):
            return unwrap_optimizer(getattr(optimizer, name))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, got {describe_value(optimizer)}.")
    return optimizer


def find_anchor(optimizer: Optimizer, candidates: Sequence[Tensor]) -> Tensor:
    """Return the first trainable one of `candidates` in `optimizer.param_groups`.

    Regularizer parameters join its group, and use its device and dtype.
    """
    optimizer_parameters = _get_parameters(optimizer)
    for parameter in candidates:
        if parameter.requires_grad and parameter in optimizer_parameters:
            return parameter
    raise ValueError(
        "Expected the optimizer to hold trainable parameters of this model, but it holds none."
    )


def validate_parameter_shapes(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
    """Raise if `optimizer` cannot train one of `parameters`."""
    names = [name for name, parameter in parameters.items() if parameter.ndim != 2]
    if isinstance(optimizer, torch.optim.Muon) and names:
        raise ValueError(
            f"torch.optim.Muon trains only matrices, and these are not: {names}. Attach the "
            "optimizer that trains the head and the biases."
        )


class OptimizerLink:
    """Adds regularizer parameters to the anchor's group, as a new group would break schedulers.

    While they are withdrawn from the optimizer, this object holds their optimizer state.
    """

    def __init__(
        self, optimizer: Optimizer, anchor: Tensor, parameters: Mapping[str, nn.Parameter]
    ) -> None:
        self._optimizer, self._anchor = optimizer, anchor
        self._names = {parameter: f"uda.{name}" for name, parameter in parameters.items()}
        self._withdrawn_states: dict[Tensor, ParameterState] | None = {}
        self._handle = optimizer.register_load_state_dict_pre_hook(self._adapt_checkpoint)
        self.join()

    def join(self) -> None:
        if self._withdrawn_states is None:
            return
        group = self._optimizer.param_groups[self._get_group_index()]
        optimizer_parameters = _get_parameters(self._optimizer)
        for parameter, name in self._names.items():
            if parameter not in optimizer_parameters:
                group["params"].append(parameter)
                group.get("param_names", []).append(name)
        self._optimizer.state.update(self._withdrawn_states)
        self._withdrawn_states = None

    def withdraw(self) -> None:
        if self._withdrawn_states is not None:
            return
        for group in self._optimizer.param_groups:
            keep_mask = [parameter not in self._names for parameter in group["params"]]
            for key in {"params", "param_names"} & group.keys():
                pairs = zip(group[key], keep_mask, strict=True)
                group[key][:] = [item for item, keep in pairs if keep]
        states = self._optimizer.state
        self._withdrawn_states = {key: states.pop(key) for key in self._names if key in states}

    def remove(self) -> None:
        self._handle.remove()
        self.withdraw()

    def get_withdrawn_states(self) -> list[ParameterState] | None:
        """Return each parameter's optimizer state, or None if the optimizer holds it."""
        if self._withdrawn_states is None:
            return None
        states = [self._withdrawn_states.get(parameter, {}) for parameter in self._names]
        return [{key: get_local_tensor(value) for key, value in state.items()} for state in states]

    def load_states(self, states: Sequence[ParameterState]) -> None:
        """Replace each parameter's optimizer state."""
        group = self._optimizer.param_groups[self._get_group_index()]
        has_device_step = bool(group.get("fused") or group.get("capturable"))
        destination: Any = self._withdrawn_states
        if destination is None:
            destination = self._optimizer.state
        for parameter, state in zip(self._names, states, strict=True):
            destination.pop(parameter, None)
            if state:
                destination[parameter] = {
                    key: _move_state(value, parameter, key != "step" or has_device_step)
                    for key, value in state.items()
                }

    def reset(self) -> None:
        """Clear the optimizer state and the gradients of the regularizers' parameters."""
        self.load_states([{}] * len(self._names))
        for parameter in self._names:
            parameter.grad = None

    @contextmanager
    def hide_gradients(self) -> Iterator[None]:
        """Prevent `optimizer.step()` from updating the regularizers' parameters."""
        gradients = [parameter.grad for parameter in self._names]
        for parameter in self._names:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in zip(self._names, gradients, strict=True):
                parameter.grad = gradient

    def follow_model_zero_grad(self, _: Tensor) -> None:
        """Before a backward pass, clear the regularizers' gradients if the anchor's is cleared."""
        stale_parameters = [parameter for parameter in self._names if parameter.grad is not None]
        if not stale_parameters:
            return
        anchor_gradient = self._anchor.grad
        is_cleared = None if anchor_gradient is None else ~get_local_tensor(anchor_gradient).any()
        for parameter in stale_parameters:
            if is_cleared is None:
                parameter.grad = None
            elif parameter.grad is not None:
                get_local_tensor(parameter.grad).masked_fill_(is_cleared, 0)

    def _get_group_index(self) -> int:
        for index, group in enumerate(self._optimizer.param_groups):
            if any(parameter is self._anchor for parameter in group["params"]):
                return index
        raise RuntimeError(
            "The head's weight is no longer in the attached optimizer. Call uda.detach(), and "
            "attach again."
        )

    def _adapt_checkpoint(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
        """Let a checkpoint load whether or not it includes the regularizers' parameters."""
        index, groups = self._get_group_index(), list(checkpoint["param_groups"])
        if index >= len(groups) or not self._names:
            return
        group = groups[index] = dict(groups[index])
        parameter_count, is_joined = len(self._names), self._withdrawn_states is None
        count_difference = len(group["params"]) - len(optimizer.param_groups[index]["params"])
        if is_joined and count_difference == -parameter_count:
            first_id = 1 + max(key for stored_group in groups for key in stored_group["params"])
            group["params"] = [*group["params"], *range(first_id, first_id + parameter_count)]
            if "param_names" in group:
                group["param_names"] = [*group["param_names"], *self._names.values()]
        elif not is_joined and count_difference == parameter_count:
            states = checkpoint["state"] = dict(checkpoint["state"])
            self.load_states([states.pop(key, {}) for key in group["params"][-parameter_count:]])
            for key in {"params", "param_names"} & group.keys():
                group[key] = group[key][:-parameter_count]
        checkpoint["param_groups"] = groups


def _get_parameters(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _move_state(value: Any, parameter: Any, use_parameter_device: bool) -> Any:
    """Return a copy of a state tensor for `parameter`, as a DTensor if that is one."""
    if not isinstance(value, Tensor):
        return value
    value = value.to(parameter.device if use_parameter_device else "cpu", copy=True)
    if is_distributed_tensor(parameter) and value.shape == parameter.shape:
        return type(parameter).from_local(value, parameter.device_mesh)
    return value
