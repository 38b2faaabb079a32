"""Each method as a list of registered regularizers."""

import inspect
from typing import Any

import uda_regularizers as udar

from ..settings import Settings

WANG_MAO_METHODS = ("erm", "erm-gp", "erm-cl", "kl", "kl-gp", "kl-cl")
WANG_MAO_BASELINES = ("dann", "mmd", "coral", "wd")
# The random search samples none of these methods' weights.
METHODS_WITHOUT_SEARCH = ("erm", "kl", "kl-default")

# Every registered name is a method too.
_COMBINATIONS = {
    "erm": (),
    "erm-gp": ("gp",),
    "erm-cl": ("cl",),
    "kl-gp": ("kl", "gp"),
    "kl-cl": ("kl", "cl"),
    "kl-default": ("kl",),
    "mian-gamma": ("mian", "spectral"),
}


def list_methods() -> list[str]:
    return [*_COMBINATIONS, *udar.get_registered_regularizers()]


def build_regularizers(settings: Settings, num_sources: int) -> list[udar.Regularizer]:
    if settings.method not in list_methods():
        raise ValueError(f"Expected method among {list_methods()}, got {settings.method!r}.")
    return [
        udar.create_regularizer(name, **_get_options(name, settings, num_sources))
        for name in _COMBINATIONS.get(settings.method, [settings.method])
    ]


def _get_options(name: str, settings: Settings, num_sources: int) -> dict[str, Any]:
    """Return the arguments that `settings` determine, or else the scaled default weight."""
    factor, hidden_size = settings.weight_factor, settings.discriminator_width
    adversary = {
        "hidden_sizes": (hidden_size, hidden_size // 2),
        "ramp_steps": settings.ramp_steps or None,
    }
    published_kl = {"source_weight": settings.kl_source_weight, "estimator": "plain"}
    options: dict[str, dict[str, Any]] = {
        "kl": {"weight": settings.kl_weight}
        | ({} if settings.method == "kl-default" else published_kl),
        "gp": {
            "weight": settings.penalty_weight,
            "scope": settings.penalty_scope,
            "method": settings.penalty_method,
        },
        "cl": {"weight": settings.control_weight},
        "mian": {"weight": settings.discriminator_weight * factor, "num_sources": num_sources}
        | adversary,
        "spectral": {},
        "dann": {"weight": settings.dann_weight * factor} | adversary,
        "wd": {"weight": factor},
    }
    signature = inspect.signature(udar.get_registered_regularizers()[name])
    return options.get(name, {"weight": signature.parameters["weight"].default * factor})
