"""Argument validation. Error messages give the expected and the actual value."""

import math
import numbers
from collections.abc import Collection

import torch
from torch import Tensor

from ._torch_compat import assert_async, is_functorch_active, is_proxy_mode_active


def describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def validate_non_negative(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"Expected {name} to be a number, got {describe_value(value)}.")
    if not (math.isfinite(value) and value >= 0):
        raise ValueError(f"Expected {name} to be finite and at least 0, got {value}.")
    return float(value)


def validate_positive(name: str, value: float) -> float:
    if validate_non_negative(name, value) == 0:
        raise ValueError(f"Expected {name} to be above 0, got {value}.")
    return float(value)


def validate_count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(f"Expected {name} to be an integer, got {value!r}.")
    if value < 1:
        raise ValueError(f"Expected {name} to be at least 1, got {value}.")
    return value if isinstance(value, torch.SymInt) else int(value)


def validate_choice(name: str, value: str, options: Collection[str]) -> str:
    if value not in options:
        raise ValueError(f"Expected {name} to be one of {list(options)}, got {value!r}.")
    return value


def validate_matrix(name: str, value: object) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        raise TypeError(
            f"Expected {name} to be a floating-point tensor, got {describe_value(value)}."
        )
    if value.ndim != 2 or value.numel() == 0:
        raise ValueError(
            f"Expected {name} to have shape (batch_size, feature_count) and at least one element, "
            f"got {tuple(value.shape)}."
        )
    return value


def validate_feature_pair(source: object, target: object) -> tuple[Tensor, Tensor]:
    source, target = validate_matrix("source", source), validate_matrix("target", target)
    if source.shape[1] != target.shape[1]:
        raise ValueError(
            "Expected source and target to have the same feature count, "
            f"got {source.shape[1]} and {target.shape[1]}."
        )
    return source, target


def validate_scalar_loss(value: object) -> None:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        raise TypeError(
            f"Expected the loss to be a floating-point tensor, got {describe_value(value)}."
        )
    if value.numel() != 1:
        raise ValueError(
            f"Expected the loss to be a scalar (the batch mean), got shape {tuple(value.shape)}."
        )


def validate_domain_indices(
    domains: object, batch_size: int, num_domains: int | None, hint: str = ""
) -> Tensor:
    """Validate that `domains` has one index in [0, num_domains) per sample, and return it.

    Values that the host cannot read are checked by an asynchronous device-side assertion.
    """
    if not isinstance(domains, Tensor) or domains.is_floating_point() or domains.is_complex():
        raise TypeError(f"Expected domains to be an integer tensor, got {describe_value(domains)}.")
    if domains.shape != (batch_size,):
        raise ValueError(
            f"Expected domains to have shape ({batch_size},), one index per sample, "
            f"got {tuple(domains.shape)}."
        )
    expected = "at least 0" if num_domains is None else f"from 0 to {num_domains - 1}"
    is_valid = domains >= 0 if num_domains is None else (domains >= 0) & (domains < num_domains)
    if not is_host_readable(domains):
        if not is_functorch_active():
            assert_async(is_valid.all(), f"Expected domain indices {expected}.{hint}")
    elif not is_valid.all():
        raise ValueError(
            f"Expected domain indices {expected}, got {int(domains.min())} to "
            f"{int(domains.max())}.{hint}"
        )
    return domains


def is_host_readable(tensor: Tensor) -> bool:
    """Return whether Python can branch on `tensor` without a device sync or breaking a trace."""
    return (
        tensor.is_cpu
        and not torch.compiler.is_compiling()
        and not is_functorch_active()
        and not is_proxy_mode_active()
    )
