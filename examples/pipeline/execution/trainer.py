"""The model, the device-resident data and the training step of one run."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import uda_regularizers as udar

from ..catalog import BUILTIN_NETWORKS, DIGIT_NETWORKS
from ..data.domain import Domain, concatenate_domains
from ..data.features import Normalizer
from ..data.streams import TargetStream
from ..data.tasks import Task
from ..experiments.methods import build_regularizers
from ..experiments.networks import build_network
from ..settings import Settings
from .run_directory import Evaluation

_POLYNOMIAL_DECAY_STEPS = 100_000
_MAX_DIAGNOSIS_SAMPLES = 2048


class Trainer:
    """Trains and evaluates one run. Under `torchrun`, each domain's batch is split across ranks."""

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self._uses_bf16 = settings.bf16 and has_native_bf16(device)
        # On the CPU, channels-last group norm is several times slower than contiguous group norm.
        uses_cpu_group_norm = device.type == "cpu" and settings.network in DIGIT_NETWORKS
        memory_format = torch.contiguous_format if uses_cpu_group_norm else torch.channels_last
        self._normalize = Normalizer(settings.network, device, memory_format)
        self._sources = [self._move_to_device(split.train) for split in task.sources]
        # Training reads only the target images. `evaluate_model` reads the labels, for the reports.
        self._target_images = task.target.train.images.to(device)
        self._target_train = Domain(self._target_images, task.target.train.labels.to(device))
        self._target_held_out = self._move_to_device(task.target.held_out)
        validation_slice = slice(_MAX_DIAGNOSIS_SAMPLES // len(task.sources))
        validation = [split.held_out.select_samples(validation_slice) for split in task.sources]
        self._source_validation = self._move_to_device(concatenate_domains(validation))

        min_sample_count = min(split.train.sample_count for split in (*task.sources, task.target))
        self.steps_per_epoch = math.ceil(min_sample_count / settings.rows)
        self.total_steps = settings.epochs * self.steps_per_epoch or settings.steps
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if settings.rows % world_size:
            raise ValueError(
                f"Expected rows to be a multiple of {world_size=}, got {settings.rows}."
            )
        self._local_batch_size = settings.rows // world_size
        self._domain_labels = torch.arange(len(task.sources), device=device).repeat_interleave(
            self._local_batch_size
        )

        torch.manual_seed(settings.seed)
        self.model = build_network(settings, self._target_images, len(task.class_names))
        self.model.to(device, memory_format=memory_format)  # type: ignore[call-overload]
        self.optimizer = _build_optimizer(settings, self.model, device)
        regularizers = build_regularizers(settings, len(task.sources))
        self._needs_target = any(regularizer.needs_target for regularizer in regularizers)
        self._class_count, stream = len(task.class_names), None
        if settings.target_stream:
            stream = TargetStream(
                settings.target_stream, self._target_train, self._local_batch_size, self._normalize
            )
        self.uda = udar.attach(
            self.model,
            self.optimizer,
            target=stream,
            regularizers=regularizers,
            total_steps=self.total_steps,
            task="multiclass",
            forward=settings.forward,
            batch_norm=settings.batch_norm,
        )
        self._forward = (
            nn.parallel.DistributedDataParallel(self.model) if world_size > 1 else self.model
        )

    def compute_loss(self) -> Tensor:
        batches = [
            source.select_samples(self._sample_indices(source.sample_count))
            for source in self._sources
        ]
        images, labels = concatenate_domains(batches)
        if (self._needs_target or self.settings.paired) and not self.settings.target_stream:
            target_indices = self._sample_indices(len(self._target_images))
            self.uda.feed(self._normalize(self._target_images[target_indices]))
        with self._create_autocast():
            logits = self._forward(self._normalize(images))
            return self.uda(self._compute_task_loss(logits.float(), labels), self._domain_labels)

    def run_step(self) -> None:
        loss = self.compute_loss()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def set_learning_rate(self, step: int) -> None:
        factor = {
            "none": 1.0,
            "cosine": (1 + math.cos(math.pi * step / self.total_steps)) / 2,
            "polynomial": max(1 - step / _POLYNOMIAL_DECAY_STEPS, 0) ** 0.9,
        }[self.settings.rate_decay]
        for group in self.optimizer.param_groups:
            # Update in place, because a CUDA graph reads this tensor's memory.
            group["lr"].fill_(group["full_rate"] * factor)

    def diagnose_model(self) -> udar.Diagnosis:
        target = self._target_train.select_samples(slice(_MAX_DIAGNOSIS_SAMPLES))
        with self._create_autocast():
            target_batches = (images for images, _ in self._iterate_batches(target))
            return udar.diagnose(
                self.model, self._iterate_batches(self._source_validation), target_batches
            )

    def evaluate_model(self) -> Evaluation:
        evaluation = self.diagnose_model().numbers()
        for regularizer in self.uda.regularizers:
            if isinstance(regularizer, udar.LabelInformationControl):
                weights = [*self.model[-1].parameters()], [*regularizer.parameters()]
                evaluation["label_distance"] = udar.functional.squared_distance(*weights).item()
        if self._target_held_out.is_labelled and self._target_train.is_labelled:
            evaluation |= self._compare_with_labels(self._target_held_out)
            oracle_samples = self._target_train.select_samples(slice(_MAX_DIAGNOSIS_SAMPLES))
            is_same = (
                self.settings.transductive
                and oracle_samples.sample_count == self._target_held_out.sample_count
            )
            oracle = evaluation if is_same else self._compare_with_labels(oracle_samples)
            evaluation["oracle"] = oracle["accuracy"]
        return evaluation

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "uda")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("model", "optimizer", "uda"):
            getattr(self, name).load_state_dict(state[name])
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].to(self.device)

    @torch.no_grad()
    def predict_scores(self, domain: Domain) -> Tensor:
        """Return logits. `probability_floor` preserves their order, so is omitted."""
        self.model.eval()
        with self._create_autocast():
            scores = [self._compute_scores(images) for images, _ in self._iterate_batches(domain)]
        self.model.train()
        return torch.cat(scores)

    def _compute_scores(self, images: Tensor) -> Tensor:
        latent, sample_count = self.model[-2], self.settings.prediction_samples
        if not (sample_count and isinstance(latent, udar.GaussianLatent)):
            return self.model(images)
        samples = latent.draw(self.model[:-2](images).repeat(sample_count, 1)).sample
        return (
            self.model[-1](samples)
            .softmax(dim=1)
            .unflatten(0, (sample_count, -1))
            .mean(dim=0)
            .log()
        )

    def _compare_with_labels(self, domain: Domain) -> Evaluation:
        scores, is_known = self.predict_scores(domain), domain.labels < self._class_count
        is_correct = scores.argmax(dim=1) == domain.labels
        evaluation = {"accuracy": 100 * is_correct[is_known].float().mean().item()}
        if not is_known.all():
            confidence = scores.double().log_softmax(dim=1).amax(dim=1)
            evaluation["auroc"] = 100 * float(roc_auc_score(is_known.cpu(), confidence.cpu()))
        return evaluation

    def _compute_task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        floor = self.settings.probability_floor
        if not floor:
            return F.cross_entropy(logits, labels)
        if floor * logits.shape[1] >= 1:
            raise ValueError(
                f"Expected probability_floor below 1 / {logits.shape[1]} classes, got {floor}."
            )
        probabilities = logits.softmax(dim=1) * (1 - floor * logits.shape[1]) + floor
        return F.nll_loss(probabilities.log(), labels)

    def _iterate_batches(self, domain: Domain) -> Iterator[tuple[Tensor, Tensor]]:
        batch_size = 4096 if self.settings.frozen else 2 * max(self.settings.rows, 32)
        for images, labels in zip(*(tensor.split(batch_size) for tensor in domain), strict=True):
            yield self._normalize(images.to(self.device)), labels

    def _sample_indices(self, sample_count: int) -> Tensor:
        return torch.randint(sample_count, (self._local_batch_size,), device=self.device)

    def _move_to_device(self, domain: Domain) -> Domain:
        return Domain(*(tensor.to(self.device) for tensor in domain))

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._uses_bf16, False)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _build_optimizer(
    settings: Settings, model: nn.Sequential, device: torch.device
) -> torch.optim.Optimizer:
    trains_backbone = not (settings.frozen or settings.network in BUILTIN_NETWORKS)
    rate_factors = (
        [(model[:1], settings.backbone_rate_factor), (model[1:], 1)]
        if trains_backbone
        else [(model, 1)]
    )
    groups = [
        {
            "params": list(module.parameters()),
            "lr": torch.tensor(settings.rate * factor, device=device),
            "full_rate": settings.rate * factor,
        }
        for module, factor in rate_factors
    ]
    weight_decay = settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=weight_decay, fused=True)
    betas, capturable = (0.9, settings.second_moment_decay), device.type == "cuda"
    return torch.optim.Adam(
        groups, betas=betas, weight_decay=weight_decay, fused=True, capturable=capturable
    )
