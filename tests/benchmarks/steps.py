"""Training steps to benchmark: unregularized, reference, and through `attach`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import uda_regularizers as udar
from tests import reference
from tests.helpers import create_gaussians


def format_milliseconds(times):
    return ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in times.items())


def measure_peak_bytes(step):
    """Return the peak CPU memory of `step`, excluding memory that persists between steps."""
    step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [
        event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    byte_deltas = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(byte_deltas).cumsum(0).max().item()


def create_kl_step(function, batch_size, d, device="cpu"):
    """Return a function that runs `function` forward and backward, `batch_size` per domain."""
    inputs = create_gaussians(2 * batch_size, 2 * batch_size, d, dtype=torch.float32)
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*inputs, batch_size).sum(), inputs)


class Workload:
    """Creates training steps on copies of one model. `lr=0` keeps their weights identical."""

    def __init__(self, model, shape, layout=torch.channels_last, device="cpu", bf16=False):
        self.model = model.to(device, memory_format=layout)
        self.images = torch.randn(shape, device=device).clone(memory_format=layout)
        self.labels = torch.arange(shape[0], device=device) % 10
        self.autocast = torch.autocast(device, torch.bfloat16, enabled=bf16)

    def _create_step(self, model, optimizer, compute_loss):
        def step():
            optimizer.zero_grad()
            with self.autocast:
                loss = compute_loss(model)
            loss.backward()
            optimizer.step()

        return step

    def create_model_and_optimizer(self):
        model = copy.deepcopy(self.model)
        return model, torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, fused=True)

    def _compute_task_loss(self, model):
        return F.cross_entropy(model(self.images), self.labels)

    def create_custom_step(self, compute_loss):
        return self._create_step(*self.create_model_and_optimizer(), compute_loss)

    def create_plain_step(self):
        return self.create_custom_step(self._compute_task_loss)

    def create_reference_penalty_step(self):
        def compute_loss(model):
            with reference.use_unfused_operators():
                return reference.add_gradient_penalty(
                    self._compute_task_loss(model), model.parameters(), 0.01
                )

        return self.create_custom_step(compute_loss)

    def create_attached_step(self, regularizers, source_count=1, forward="auto"):
        """Return a step through `attach`. If a target is needed, it is the last domain."""
        model, optimizer = self.create_model_and_optimizer()
        needs_target = any(regularizer.needs_target for regularizer in regularizers)
        source_batch_size = (
            len(self.labels) * source_count // (source_count + 1)
            if needs_target
            else len(self.labels)
        )
        domains = (
            torch.arange(source_batch_size) * source_count // source_batch_size
            if source_count > 1
            else None
        )
        source, labels = self.images[:source_batch_size], self.labels[:source_batch_size]
        uda = udar.attach(
            model,
            optimizer,
            target=[self.images[source_batch_size:]],
            regularizers=regularizers,
            forward=forward,
        )
        return self._create_step(
            model, optimizer, lambda model: uda(F.cross_entropy(model(source), labels), domains)
        )


def create_digit_network(feature_count, *latent):
    """Return the published digit network. A `GaussianLatent` halves `feature_count`."""
    layers, in_channels = [], 1
    for out_channels, stride in ((64, 1), (128, 2), (128, 1), (feature_count, 1)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, stride, 1),
            nn.ReLU(),
            nn.GroupNorm(8, out_channels),
        ]
        in_channels = out_channels
    head = nn.Linear(feature_count // 2 if latent else feature_count, 10)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *latent, head)
