"""Regularizers by name, for the pipeline and DomainBed."""

from collections.abc import Callable
from typing import Any

from .. import validation
from .base import Regularizer

_REGISTRY: dict[str, type[Regularizer]] = {}


def register_regularizer[Class: type[Regularizer]](name: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers a regularizer.

    Args:
        name: An identifier. The class's first parameter must be `weight`, with a default.

    Returns:
        The decorator, which returns its class unchanged.

    Raises:
        ValueError: If `name` is not an identifier, or is registered for a class of another name.
    """
    if not name.isidentifier():
        raise ValueError(f"Expected name to be an identifier, got {name!r}.")

    def register_class(regularizer_class: Class) -> Class:
        # A notebook cell that runs again defines its class again.
        existing_class = _REGISTRY.get(name, regularizer_class)
        if existing_class.__name__ != regularizer_class.__name__:
            raise ValueError(f"The name {name!r} is registered for {existing_class.__name__}.")
        _REGISTRY[name] = regularizer_class
        return regularizer_class

    return register_class


def get_registered_regularizers() -> dict[str, type[Regularizer]]:
    """List the registry.

    Returns:
        A new dict from each name to its class.
    """
    return dict(_REGISTRY)


def create_regularizer(name: str, **options: Any) -> Regularizer:
    """Instantiate a registered regularizer.

    Args:
        name: Its registered name.
        **options: The arguments of its class, such as `weight`.

    Returns:
        The new regularizer.

    Raises:
        ValueError: If `name` is not registered.

    >>> create_regularizer("coral", weight=0.5)
    CorrelationAlignment(weight=0.5)
    """
    return _REGISTRY[validation.validate_choice("name", name, _REGISTRY)](**options)
