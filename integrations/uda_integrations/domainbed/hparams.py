"""Default and random-search hyperparameters: the papers' values, and ranges around them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from domainbed import datasets, hparams_registry
from domainbed.lib.misc import seed_hash

import uda_regularizers as udar

from .algorithms import get_regularizer_names

SampleFunction = Callable[[np.random.RandomState], Any]

_SMALL_IMAGE_DATASETS = ("Debug28", "RotatedMNIST", "ColoredMNIST", "MNISTUSPS", "SVHNMNIST")
_KL_WEIGHTS = {"RotatedMNIST": 0.2, "SVHNMNIST": 0.055}


def _define_constant(value: Any) -> tuple[Any, SampleFunction]:
    return value, lambda _: value


def _define_log_uniform(value: float, decades: float = 1.0) -> tuple[float, SampleFunction]:
    return value, lambda rng: float(value * 10 ** rng.uniform(-decades, decades))


def _get_regularizer_hparams(name: str, dataset: str) -> dict[str, tuple[Any, SampleFunction]]:
    is_small = dataset in _SMALL_IMAGE_DATASETS
    kl_weight = _KL_WEIGHTS.get(dataset, 0.1)
    default_weight = (
        inspect.signature(udar.get_registered_regularizers()[name]).parameters["weight"].default
    )
    return {
        "gp": {
            "gp_weight": (0.1, lambda rng: float(rng.uniform(0.1, 0.9))),
            "gp_every": _define_constant(1),
        },
        "cl": {"cl_weight": (0.01, lambda rng: float(10 ** rng.uniform(-6, np.log10(0.8))))},
        "kl": {
            "kl_weight": _define_log_uniform(kl_weight if is_small else 0.002, 0.5),
            "kl_source_weight": _define_log_uniform(kl_weight if is_small else 0.001, 0.5),
            "kl_estimator": _define_constant("skewed"),
            **({"batch_size": _define_constant(256)} if is_small else {}),
        },
        "mian": {
            "mian_weight": _define_log_uniform(
                1.0 if is_small else 0.2 if dataset == "OfficeHome" else 0.1
            ),
            "mian_loss": _define_constant("least_squares"),
            "mian_hidden": _define_constant([1024, 512] if is_small else [256, 128]),
        },
        # Its memory has to fill with one target before another source becomes the target.
        "recommended": {
            "recommended_weight": _define_log_uniform(1.0, 0.5),
            "turn_steps": _define_constant(100),
        },
    }.get(name, {f"{name}_weight": _define_log_uniform(default_weight)})


def register_hparams() -> None:
    get_upstream_hparams = hparams_registry._hparams

    def _hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
        dataset = dataset.partition(":")[0]
        extra_hparams: dict[str, tuple[Any, SampleFunction]] = {}
        names = get_regularizer_names(algorithm)
        if names:
            step_count = getattr(getattr(datasets, dataset, None), "N_STEPS", None)
            extra_hparams = {
                "total_steps": _define_constant(step_count),
                "turn_steps": _define_constant(1),
            }
        for name in names or (["gp"] if algorithm.endswith("_GP") else []):
            extra_hparams |= _get_regularizer_hparams(name, dataset)
        # The upstream registry identifies small-image data sets by name.
        upstream_dataset = "RotatedMNIST" if dataset in ("MNISTUSPS", "SVHNMNIST") else dataset
        hparams = get_upstream_hparams(algorithm.removesuffix("_GP"), upstream_dataset, random_seed)
        return hparams | {
            name: (default, sample_value(np.random.RandomState(seed_hash(random_seed, name))))
            for name, (default, sample_value) in extra_hparams.items()
        }

    hparams_registry._hparams = _hparams
