"""Settings and flags for runs of a few steps on the synthetic digit datasets."""

import torch

from examples.pipeline.settings import make_settings

CPU = torch.device("cpu")
SHORT_RUN_OVERRIDES = {"steps": 4, "rows": 8, "evaluations": 2, "bf16": False}
SHORT_RUN_FLAGS = [
    "--seeds",
    "0",
    "--set",
    *(f"{name}={value}" for name, value in SHORT_RUN_OVERRIDES.items()),
]


def make_short_settings(method="kl", preset="cpu", **overrides):
    return make_settings(preset, "svhn-synth", method, **SHORT_RUN_OVERRIDES | overrides)
