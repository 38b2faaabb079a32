"""Park and Lee's claims for one discriminator over N: less computation, lower gradient variance.

Both variants use `udar.InformationDiscriminator`: one instance with N sources, or N instances with
one source each, whose losses are averaged. Each metric is the ratio of separate to single.
"""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate
from tqdm import tqdm

import uda_regularizers as udar

from ..data.digits import load_rotated_mnist
from ..data.domain import Domain

COLUMNS = ("sources", "time", "parameters", "variance", "relative_variance")
_BATCH_SIZE, _FEATURE_COUNT, _GRADIENT_SAMPLE_COUNT = 64, 128, 40


class DiscriminatorGroup(nn.Module):
    def __init__(
        self, source_count: int, separate: bool, feature_count: int, hidden_sizes: Sequence[int]
    ) -> None:
        super().__init__()
        self.source_count, sources_per_discriminator = source_count, 1 if separate else source_count
        self.discriminators = nn.ModuleList(
            udar.InformationDiscriminator(
                1.0,
                num_sources=sources_per_discriminator,
                num_features=feature_count,
                hidden_sizes=hidden_sizes,
            )
            for _ in range(source_count // sources_per_discriminator)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return the mean loss. `features` has one equal-sized batch per domain, target last."""
        batch_size = len(features) // (self.source_count + 1)
        losses = []
        source_chunks = features[:-batch_size].chunk(len(self.discriminators))
        for discriminator, source_features in zip(self.discriminators, source_chunks, strict=True):
            domains = torch.arange(len(source_features)) // batch_size
            batch = udar.Representations(
                source_features=source_features,
                target_features=features[-batch_size:],
                domains=domains,
            )
            losses.append(discriminator(batch))
        return torch.stack(losses).mean()


def compare_discriminators(
    data_root: Path, source_counts: Sequence[int], seeds: Sequence[int], steps: int = 300
) -> list[dict[str, Any]]:
    """Return one CSV row of `COLUMNS` for each of `source_counts`."""
    (mnist,) = load_rotated_mnist(data_root, ["0"])
    rows = []
    for source_count in tqdm(source_counts, "discriminators", disable=None):
        metrics = []
        for separate in (True, False):
            variances = [
                _measure_gradient_variance(mnist, source_count, separate, seed, steps)
                for seed in seeds
            ]
            means = map(statistics.mean, zip(*variances, strict=True))
            metrics.append([*_measure_cost(source_count, separate), *means])
        ratios = [
            f"{separate_value / single_value:.2f}"
            for separate_value, single_value in zip(*metrics, strict=True)
        ]
        rows.append(dict(zip(COLUMNS, [source_count, *ratios], strict=True)))
    return rows


def _measure_cost(source_count: int, separate: bool) -> tuple[float, float]:
    """Return the seconds per forward and backward pass, and the parameter count.

    The layer and batch sizes are those published for the digit tasks.
    """
    discriminators = DiscriminatorGroup(source_count, separate, 2048, (1024, 512))
    features = torch.randn(128 * (source_count + 1), 2048, requires_grad=True)
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        discriminators.zero_grad()
        discriminators(features).backward()
        durations.append(time.perf_counter() - start)
    return min(durations), sum(parameter.numel() for parameter in discriminators.parameters())


def _measure_gradient_variance(
    mnist: Domain, source_count: int, separate: bool, seed: int, steps: int
) -> tuple[float, float]:
    """Train for `steps`, then measure the discriminator loss's gradient on the encoder weight.

    Return the gradient's variance, and that variance divided by its mean square.
    """
    torch.manual_seed(seed)
    partitions = [
        mnist.select_samples(slice(index, None, source_count + 1))
        for index in range(source_count + 1)
    ]
    images_by_domain = [
        rotate(
            partition.images / 255, 75 * index / source_count, InterpolationMode.BILINEAR
        ).flatten(1)
        for index, partition in enumerate(partitions)
    ]
    encoder = nn.Sequential(
        nn.Linear(28 * 28, _FEATURE_COUNT), nn.BatchNorm1d(_FEATURE_COUNT), nn.ReLU()
    )
    head = nn.Linear(_FEATURE_COUNT, 10)
    discriminators = DiscriminatorGroup(source_count, separate, _FEATURE_COUNT, (128, 64))
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, head, discriminators]).parameters())

    def compute_losses() -> tuple[Tensor, Tensor]:
        indices = torch.randint(partitions[-1].sample_count, (_BATCH_SIZE,))
        features = encoder(torch.cat([images[indices] for images in images_by_domain]))
        labels = torch.cat([partition.labels[indices] for partition in partitions[:-1]])
        return F.cross_entropy(head(features[:-_BATCH_SIZE]), labels), discriminators(features)

    for _ in range(steps):
        optimizer.zero_grad()
        torch.add(*compute_losses()).backward()
        optimizer.step()
    weight = next(encoder.parameters())
    samples = [
        torch.autograd.grad(compute_losses()[1], weight)[0] for _ in range(_GRADIENT_SAMPLE_COUNT)
    ]
    gradients = torch.stack(samples)
    variance = gradients.var(dim=0).sum()
    return variance.item(), (variance / gradients.square().mean(dim=0).sum()).item()
