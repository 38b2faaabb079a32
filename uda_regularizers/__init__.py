"""Unsupervised domain adaptation for any PyTorch model, in one line of the training loop."""

from . import functional
from .attachment import Adapter, attach
from .diagnostics import Diagnosis, GradientVariance, diagnose
from .latent import Gaussian, GaussianLatent
from .regularizers import (
    CorrelationAlignment,
    DomainAdversarial,
    GradientPenalty,
    InformationDiscriminator,
    InformationMaximization,
    KLAlignment,
    LabelInformationControl,
    MaximumMeanDiscrepancy,
    MinimumClassConfusion,
    ModelInfo,
    NeighbourhoodAgreement,
    Recommended,
    Regularizer,
    SpectralPenalty,
    SpreadMatching,
    ViewConsistency,
    WassersteinAlignment,
    create_regularizer,
    get_registered_regularizers,
    register_regularizer,
)
from .representations import Representations
from .second_order import SecondDerivativeError

__version__ = "0.3.0"

__all__ = [
    "Adapter",
    "CorrelationAlignment",
    "Diagnosis",
    "DomainAdversarial",
    "Gaussian",
    "GaussianLatent",
    "GradientPenalty",
    "GradientVariance",
    "InformationDiscriminator",
    "InformationMaximization",
    "KLAlignment",
    "LabelInformationControl",
    "MaximumMeanDiscrepancy",
    "MinimumClassConfusion",
    "ModelInfo",
    "NeighbourhoodAgreement",
    "Recommended",
    "Regularizer",
    "Representations",
    "SecondDerivativeError",
    "SpectralPenalty",
    "SpreadMatching",
    "ViewConsistency",
    "WassersteinAlignment",
    "attach",
    "create_regularizer",
    "diagnose",
    "functional",
    "get_registered_regularizers",
    "register_regularizer",
]
