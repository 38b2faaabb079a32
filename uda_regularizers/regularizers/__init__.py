"""One module for each method: its state, schedule and defaults."""

from .adversarial.domain_adversarial import DomainAdversarial
from .adversarial.information_discriminator import InformationDiscriminator
from .adversarial.wasserstein import WassersteinAlignment
from .alignment.correlation_alignment import CorrelationAlignment
from .alignment.kl_alignment import KLAlignment
from .alignment.mean_discrepancy import MaximumMeanDiscrepancy
from .alignment.spread_matching import SpreadMatching
from .base import ModelInfo, Regularizer
from .generalization.gradient_penalty import GradientPenalty
from .generalization.label_information import LabelInformationControl
from .generalization.spectral_penalty import SpectralPenalty
from .recipe.recommended import Recommended
from .registry import create_regularizer, get_registered_regularizers, register_regularizer
from .self_training.class_confusion import MinimumClassConfusion
from .self_training.information_maximization import InformationMaximization
from .self_training.neighbourhood import NeighbourhoodAgreement
from .self_training.view_consistency import ViewConsistency

__all__ = [
    "CorrelationAlignment",
    "DomainAdversarial",
    "GradientPenalty",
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
    "SpectralPenalty",
    "SpreadMatching",
    "ViewConsistency",
    "WassersteinAlignment",
    "create_regularizer",
    "get_registered_regularizers",
    "register_regularizer",
]
