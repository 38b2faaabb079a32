"""Measure adaptation without target labels. `plots` needs the `plots` extra."""

from .diagnosis import Diagnosis, diagnose
from .gradient_variance import GradientVariance

__all__ = ["Diagnosis", "GradientVariance", "diagnose"]
