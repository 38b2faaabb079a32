"""Stateless tensor functions. All of them compose with `torch.func`."""

from .discrepancy import mean_discrepancy, moment_distance, spread_gap
from .discriminator import domain_loss
from .mixture import mixture_divergences, mixture_log_prob
from .penalty import squared_distance, squared_norm, with_gradient_penalty
from .predictions import class_confusion, prediction_information
from .schedules import ramp
from .spectral import spectral_penalty

__all__ = [
    "class_confusion",
    "domain_loss",
    "mean_discrepancy",
    "mixture_divergences",
    "mixture_log_prob",
    "moment_distance",
    "prediction_information",
    "ramp",
    "spectral_penalty",
    "spread_gap",
    "squared_distance",
    "squared_norm",
    "with_gradient_penalty",
]
