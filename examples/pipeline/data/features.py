"""Input normalization, and the on-disk cache of a frozen backbone's features."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor
from tqdm import tqdm

from uda_integrations.cli.files import write_atomically

from ..catalog import BUILTIN_NETWORKS
from .domain import Domain


class Normalizer:
    """Maps uint8 images to [-1, 1], or standardizes them as in a timm model's pretraining.

    Floating-point features are returned unchanged.
    """

    def __init__(
        self, network: str, device: torch.device, memory_format: torch.memory_format
    ) -> None:
        self._memory_format = memory_format
        mean: tuple[float, ...] = (0.5,)
        std = mean
        if network not in BUILTIN_NETWORKS:
            config = timm.get_pretrained_cfg(network)
            if config is None:
                raise ValueError(
                    f"Expected network among {BUILTIN_NETWORKS} or a timm model, got {network!r}."
                )
            mean, std = config.mean, config.std
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std)
        )

    def __call__(self, batch: Tensor) -> Tensor:
        if batch.is_floating_point():
            return batch
        return ((batch - self._mean) / self._std).clone(memory_format=self._memory_format)


def load_backbone(name: str, image_size: int) -> torch.nn.Module:
    config = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    return timm.create_model(name, pretrained=True, num_classes=0, **options)


def load_cached_features(
    data_root: Path, cache_key: str, network: str, read_domain: Callable[[], Domain]
) -> Domain:
    """Return the features of `read_domain()`, computed once per `network` and `cache_key`."""
    digest = hashlib.sha256((network + cache_key).encode()).hexdigest()[:16]
    path = data_root / "features" / f"{digest}.pt"
    if not path.exists():
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        domain, normalize = read_domain(), Normalizer(network, device, torch.channels_last)
        model = load_backbone(network, domain.images.shape[-1]).eval().to(device)
        batches = tqdm(domain.images.split(32), desc="features", leave=False, disable=None)
        with torch.no_grad():
            features = torch.cat([model(normalize(batch.to(device))).cpu() for batch in batches])
        with write_atomically(path) as temporary_path:
            torch.save([features, domain.labels], temporary_path)
    return Domain(*torch.load(path, weights_only=True))
