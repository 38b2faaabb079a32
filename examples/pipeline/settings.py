"""The settings that determine a run's result, and the two presets."""

import dataclasses
import math
import random
from dataclasses import dataclass
from typing import Any

from .catalog import BUILTIN_NETWORKS, IMAGE_BENCHMARKS, SENSOR_NETWORKS

PRESETS = ("cpu", "paper")

_FIELDS_WITH_MINIMUM_ONE = ("image_size", "rows", "steps", "imbalance", "evaluations")
_CHOICES = {
    "forward": ("auto", "joint", "separate"),
    "target_stream": ("", "sorted", "unbatched"),
    "optimizer": ("adam", "sgd"),
    "rate_decay": ("cosine", "polynomial", "none"),
}


@dataclass(frozen=True)
class Settings:
    """One run's configuration. The defaults are those of the `cpu` preset for digit tasks.

    Field names and values are stored in `result.json` and hashed into the run directory name.
    """

    preset: str
    task: str
    method: str
    seed: int = 0
    trial: int = 0
    """The index of a random-search trial. 0 uses the preset's weights."""

    network: str = "tiny_digit"
    """One of `catalog.BUILTIN_NETWORKS`, or a timm model's name."""
    latent: int = 64
    """The classifier's input feature count. 0 connects it directly to a timm backbone."""
    probabilistic: bool = False
    """Whether the network has a `GaussianLatent`."""
    frozen: bool = False
    """Train batch norm and a linear head on the timm model's cached features."""
    frozen_hidden_size: int = 0
    """If positive, the head on frozen features is Linear, BatchNorm, ReLU, Linear of this size."""
    frozen_norm: bool = False
    image_size: int = 160

    rows: int = 64
    """The batch size per domain."""
    steps: int = 1500
    epochs: int = 0
    """If positive, replaces `steps`. An epoch is one pass over the smallest training split."""
    optimizer: str = "adam"
    rate: float = 5e-3
    backbone_rate_factor: float = 1.0
    rate_decay: str = "cosine"
    weight_decay: float = 0.0
    second_moment_decay: float = 0.999
    bf16: bool = True
    """Use bf16 autocast if the device has native bf16, and float32 otherwise."""

    forward: str = "joint"
    """As for `attach`. The papers' methods train on one batch of all domains."""
    batch_norm: str = "auto"
    """As for `attach`."""

    kl_weight: float = 0.1
    kl_source_weight: float = 0.1
    penalty_weight: float = 0.003
    penalty_scope: str = "model"
    penalty_method: str = "exact"
    control_weight: float = 0.01
    discriminator_weight: float = 1.0
    discriminator_width: int = 256
    ramp_steps: int = 0
    """0 ramps over all steps of the run."""
    dann_weight: float = 1.0
    weight_factor: float = 1.0
    """Multiplies the weight of the baselines, the class-aware methods and the recipe."""
    probability_floor: float = 0.0
    prediction_samples: int = 0
    """0 predicts from the latent's mean."""

    transductive: bool = False
    """Train on the entire target without labels and evaluate on it, as in the Office benchmarks."""
    target_fraction: float = 1.0
    imbalance: float = 1.0
    """Subsample the target so that its largest class is this many times its smallest."""
    class_fraction: float = 1.0
    """Keep this fraction of the target's classes."""
    rare_class: bool = False
    """Relabel all domains as a binary task, in which a fifteenth of the classes are positive."""
    unknown_fraction: float = 0.0
    """Remove this fraction of the classes from the sources. Accuracy counts the other classes."""
    target_stream: str = ""
    """Read the target from a stream: "sorted" by class, or "unbatched", at batch size 1."""
    paired: bool = False
    """Draw target batches even if no method reads them, so all methods see the same source ones."""
    evaluations: int = 6
    folders: tuple[str, ...] = ()
    """The directories of a stored run on custom images, which `report` still lists."""
    folders_digest: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = 1 if name in _FIELDS_WITH_MINIMUM_ONE else 0
            if isinstance(value, int | float) and not minimum <= value < math.inf:
                raise ValueError(
                    f"Expected {name} to be finite and at least {minimum}, got {value}."
                )
            if name in _CHOICES and value not in _CHOICES[name]:
                raise ValueError(f"Expected {name} among {_CHOICES[name]}, got {value!r}.")
        if not self.latent and (self.probabilistic or self.network in BUILTIN_NETWORKS):
            raise ValueError(
                f"Expected latent to be at least 1 with network={self.network!r} and "
                f"probabilistic={self.probabilistic}, got 0."
            )

    def get_overrides(self) -> dict[str, Any]:
        """Return the fields that differ from the preset and the trial's sampled weights."""
        identity = self.preset, self.task, self.method, self.seed, self.trial
        default_values = vars(make_settings(*identity, folders=self.folders))
        # `frozen` determines the preset's other values.
        preset_values = vars(make_settings(*identity, folders=self.folders, frozen=self.frozen))
        default_values |= preset_values | {"frozen": default_values["frozen"], "folders": ()}
        return {name: value for name, value in vars(self).items() if value != default_values[name]}

    def derive_trial(self, trial: int, **overrides: Any) -> "Settings":
        """Rebuild these settings for `trial`, with the current overrides and then `overrides`."""
        overrides = self.get_overrides() | overrides
        return make_settings(self.preset, self.task, self.method, self.seed, trial, **overrides)


# The type of each field, except those that identify a run and its data.
OVERRIDABLE_FIELDS: dict[str, type] = {
    field.name: type(field.default) for field in dataclasses.fields(Settings)[5:-2]
}


def format_variant(settings: Settings) -> str:
    """Return the overrides as text, such as `rows=16 steps=500`."""
    overrides = settings.get_overrides().items()
    return " ".join(f"{name}={value}" for name, value in overrides if name != "folders")


def parse_override(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if name not in OVERRIDABLE_FIELDS:
        raise ValueError(
            f"Expected NAME=VALUE with a name among {[*OVERRIDABLE_FIELDS]}, got {text!r}."
        )
    try:
        if OVERRIDABLE_FIELDS[name] is bool:
            return name, {"true": True, "false": False}[value.lower()]
        return name, OVERRIDABLE_FIELDS[name](value)
    except (KeyError, ValueError):
        type_name = OVERRIDABLE_FIELDS[name].__name__
        raise ValueError(f"Expected {name} to be {type_name}, got {value!r}.") from None


def make_settings(
    preset: str, task: str, method: str, seed: int = 0, trial: int = 0, **overrides: Any
) -> Settings:
    """Merge the preset for `task` and `method`, the weights of `trial`, then `overrides`."""
    if preset not in PRESETS:
        raise ValueError(f"Expected preset among {PRESETS}, got {preset!r}.")
    family = task.partition("-")[0]
    is_image_directory_task = family in IMAGE_BENCHMARKS or bool(overrides.get("folders"))
    values: dict[str, Any]
    if family in SENSOR_NETWORKS:
        values = _SENSOR_VALUES | {"network": SENSOR_NETWORKS[family]}
    elif preset == "cpu":
        if is_image_directory_task:
            values = _get_cpu_image_directory_values(overrides.get("frozen", True))
            if "+" in task:
                values |= {"network": "resnet50.a1_in1k"}
        else:
            values = _get_published_kl_weights(task)
        if method == "wd":
            # The library's default. At the published 1, one critic update per step cannot track
            # the encoder.
            values |= {"weight_factor": 0.1}
    elif family == "visda17":
        values = _get_wang_mao_values(task, method) | _VISDA_VALUES
    elif is_image_directory_task:
        weight = 0.2 if "home" in family else 0.1
        values = _MIAN_VALUES | _MIAN_OFFICE_VALUES | {"discriminator_weight": weight}
    elif "+" in task or method.startswith("mian"):
        values = _MIAN_VALUES
    else:
        values = _get_wang_mao_values(task, method)
    transductive = family in SENSOR_NETWORKS or (is_image_directory_task and family != "visda17")
    values = values | {"transductive": transductive} | _sample_trial_weights(trial)
    is_cpu_image_pair = preset == "cpu" and is_image_directory_task and "+" not in task
    if method == "recommended" or (is_cpu_image_pair and method != "erm"):
        values["forward"] = "auto"
    if "steps" in overrides:
        values["epochs"] = 0
    return Settings(preset, task, method, seed, trial, **(values | overrides))


def _get_cpu_image_directory_values(frozen: bool) -> dict[str, Any]:
    common_values = {
        "network": "resnet18.a1_in1k",
        "rows": 32,
        "discriminator_weight": 0.1,
    }
    if frozen:
        return common_values | {"frozen": True, "steps": 600, "rate": 1e-3, "bf16": False}
    return common_values | {
        "image_size": 96,
        "latent": 0,
        "steps": 150,
        "backbone_rate_factor": 0.03,
    }


def _get_published_kl_weights(task: str) -> dict[str, Any]:
    weight = 0.2 if task.startswith("rotated") else 0.055 if task == "svhn-mnist" else 0.1
    return {"kl_weight": weight, "kl_source_weight": weight}


def _get_wang_mao_values(task: str, method: str) -> dict[str, Any]:
    uses_kl = method.startswith("kl")
    values = _get_published_kl_weights(task) | {
        "network": "digit",
        "latent": 256 if uses_kl or method == "recommended" else 128,
        "probabilistic": uses_kl,
        "rows": 256 if uses_kl or method == "recommended" else 64,
        "epochs": 100,
        "rate": 1e-3,
        "rate_decay": "none",
        "penalty_weight": 0.1,
        "dann_weight": 10.0,
        "prediction_samples": 20 if uses_kl else 0,
        "evaluations": 20,
    }
    if task == "svhn-mnist":
        values |= {"network": "svhn", "latent": 16, "probability_floor": 0.01 * uses_kl}
    return values


_SENSOR_VALUES: dict[str, Any] = {
    "rows": 32,
    "steps": 400,
    "rate": 3e-3,
    "bf16": False,
    "forward": "auto",
    "evaluations": 3,
}
_VISDA_VALUES = {
    "network": "resnet50.tv_in1k",
    "frozen_norm": True,
    "image_size": 224,
    "latent": 16,
    "epochs": 20,
    "rate": 1e-5,
    "kl_weight": 0.002,
    "kl_source_weight": 0.001,
    "probability_floor": 0.05,
}
_MIAN_VALUES = {
    "network": "mian",
    "latent": 2048,
    "rows": 128,
    "steps": 50_000,
    "rate": 2e-4,
    "second_moment_decay": 0.99,
    "rate_decay": "polynomial",
    "weight_decay": 5e-4,
    "discriminator_width": 1024,
    "ramp_steps": 18_000,
    "evaluations": 20,
}
_MIAN_OFFICE_VALUES = {
    "network": "resnet50.tv_in1k",
    "image_size": 224,
    "latent": 256,
    "rows": 16,
    "steps": 25_000,
    "optimizer": "sgd",
    "rate": 1e-2,
    "backbone_rate_factor": 0.1,
    "discriminator_width": 256,
    "ramp_steps": 0,
}


def _sample_trial_weights(trial: int) -> dict[str, float]:
    """Sample the paper's two weights from its ranges, and `weight_factor` from [0.1, 10]."""
    if trial == 0:
        return {}
    uniform = random.Random(trial).uniform
    return {
        "penalty_weight": round(uniform(0.1, 0.9), 3),
        "control_weight": float(f"{10 ** uniform(-6, -0.097):.3g}"),
        "weight_factor": round(10 ** uniform(-1, 1), 3),
    }
