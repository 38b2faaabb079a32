"""DomainBed's ERM with the registered regularizers."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from domainbed import algorithms
from torch import Tensor

import uda_regularizers as udar
from uda_regularizers.attachment.gathering import build_representations
from uda_regularizers.attachment.reduction import ReducedPasses
from uda_regularizers.attachment.runner import ForwardRunner
from uda_regularizers.data.augmentation import perturb_batch
from uda_regularizers.data.model_call import ModelCall
from uda_regularizers.models.batch_norm import BatchNormPolicy
from uda_regularizers.models.capture import FeatureCapture
from uda_regularizers.models.heads import find_heads
from uda_regularizers.models.teacher import EmaTeacher
from uda_regularizers.regularizers.collection import RegularizerCollection

from .moment_matching import add_target_alignment
from .penalized import PENALIZABLE_ALGORITHMS, create_gradient_penalty, with_gradient_penalty

type Hparams = dict[str, Any]
type Minibatches = Sequence[tuple[Tensor, Tensor]]

# The algorithms that DomainBed lists, with the registered names of their regularizers.
LISTED_ALGORITHMS = {
    "ERM_GP": ("gp",),
    "ERM_CL": ("cl",),
    "KL": ("kl",),
    "KL_GP": ("kl", "gp"),
    "KL_CL": ("kl", "cl"),
    "MIAN": ("mian",),
    "MIAN_Gamma": ("mian", "spectral"),
    "Recommended": ("recommended",),
}


class RegularizedERM(algorithms.ERM):
    """Uses the forward runner without `attach`: a source that acts as the target keeps its labels.

    The argument `<option>` of the regularizer `<name>` is the hyperparameter `<name>_<option>`.
    """

    regularizer_names: Sequence[str] = ()
    step: Tensor

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.register_buffer("step", torch.zeros(()))
        self._heads, self._update_count = find_heads(self.classifier), 0
        self.penalty = create_gradient_penalty(hparams) if "gp" in self.regularizer_names else None
        self.terms = self._build_terms(num_domains)
        # The constructor is not given the task, and without a target MIAN has one output fewer.
        has_source_terms = "mian" in self.regularizer_names and num_domains > 1
        self.terms_across_sources = self._build_terms(num_domains - 1) if has_source_terms else None
        self.teacher = EmaTeacher(self.network) if self.terms.needs_teacher else None

    def update(
        self, minibatches: Minibatches, unlabeled: Sequence[Tensor] | None = None
    ) -> dict[str, float]:
        terms, sources = self.terms, list(minibatches)
        if terms and not unlabeled:
            if len(sources) < 2:
                raise ValueError(
                    f"{type(self).__name__} needs a target, or a second source to act as one, and "
                    "got one source. Pass --task domain_adaptation --uda_holdout_fraction 0.8."
                )
            if self.terms_across_sources is not None:
                terms = self.terms_across_sources
            else:
                rotation_index = self._update_count // self.hparams["turn_steps"]
                sources.append(sources.pop(rotation_index % len(sources)))
        # The policy also covers the backward pass, which may recompute checkpointed layers.
        with contextlib.closing(BatchNormPolicy(self.network)) as batch_norm:
            loss, metrics = self._compute_loss(terms, sources, unlabeled, batch_norm)
            if self.penalty is not None:
                loss = self.penalty.penalize(loss, self.network.parameters())
                metrics |= self.penalty.metrics
            self.optimizer.zero_grad()
            loss.backward()
        self.optimizer.step()
        if self.teacher is not None:
            self.teacher.update(self.step)
        terms.after_step()
        self.step += 1
        self._update_count += 1
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))

    def _build_terms(self, num_sources: int) -> RegularizerCollection:
        names = [name for name in self.regularizer_names if name != "gp"]
        regularizers = [_create_regularizer(name, self.hparams, num_sources) for name in names]
        terms = RegularizerCollection(term for term in regularizers if term.is_active)
        terms.build(udar.ModelInfo(self._heads, has_latent=False))
        self.optimizer.param_groups[0]["params"].extend(terms.parameters())
        return terms

    def _compute_loss(
        self,
        terms: RegularizerCollection,
        sources: Minibatches,
        unlabeled: Sequence[Tensor] | None,
        batch_norm: BatchNormPolicy,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and its metrics. Without `unlabeled`, the last source is the target."""
        inputs, labels = zip(*sources, strict=True)
        call, network = ModelCall((torch.cat(inputs),), {}), self.network
        with FeatureCapture(network, self._heads) as capture:
            logits, source = capture.run(lambda: call.run(network), terms.draw_latent)
            loss = F.cross_entropy(logits, torch.cat(labels))
            metrics = {"loss": loss.detach()}
            if not terms:
                return loss, metrics
            target_inputs, target = torch.cat(list(unlabeled)) if unlabeled else inputs[-1], None
            if not unlabeled:
                labels = labels[:-1]
                source, target = source.split([sum(map(len, labels)), len(target_inputs)])
            runner = ForwardRunner(
                network, network, capture, terms, batch_norm, perturb_batch, self.teacher
            )
            passes = runner.run_target(call, dict.fromkeys(call.inputs, target_inputs), target)
        domains = torch.cat([torch.full_like(batch, index) for index, batch in enumerate(labels)])
        schedule = {"step": self.step, "total_steps": self.hparams["total_steps"]}
        batch = build_representations(ReducedPasses(source, passes, domains), **schedule)
        loss, term_metrics = terms.add_terms(loss, batch)
        return loss, metrics | term_metrics


def _create_regularizer(name: str, hparams: Hparams, num_sources: int) -> udar.Regularizer:
    values = {f"{name}_num_sources": num_sources, "mian_hidden_sizes": hparams.get("mian_hidden")}
    values |= hparams
    parameters = inspect.signature(udar.get_registered_regularizers()[name]).parameters
    options = {key: values[f"{name}_{key}"] for key in parameters if f"{name}_{key}" in values}
    return udar.create_regularizer(name, **options)


def get_regularizer_names(algorithm_name: str) -> Sequence[str]:
    """Return the algorithm's `regularizer_names`, or an empty tuple for an upstream algorithm."""
    return getattr(getattr(algorithms, algorithm_name, None), "regularizer_names", ())


def register_listed_algorithms() -> None:
    for algorithm_name, names in LISTED_ALGORITHMS.items():
        _define_algorithm(algorithm_name, names)
        algorithms.ALGORITHMS.append(algorithm_name)
    # Not listed, so that a sweep's default list does not double.
    for name in PENALIZABLE_ALGORITHMS:
        algorithm = add_target_alignment(getattr(algorithms, name))
        setattr(algorithms, f"{name}_GP", with_gradient_penalty(algorithm))


def register_unlisted_algorithms() -> None:
    """Define an algorithm for each registered regularizer, under the name of its class."""
    for name, regularizer_class in udar.get_registered_regularizers().items():
        if not hasattr(algorithms, regularizer_class.__name__):
            _define_algorithm(regularizer_class.__name__, (name,))


def _define_algorithm(algorithm_name: str, regularizer_names: Sequence[str]) -> None:
    attributes = {"regularizer_names": regularizer_names, "__module__": algorithms.__name__}
    setattr(algorithms, algorithm_name, type(algorithm_name, (RegularizedERM,), attributes))
