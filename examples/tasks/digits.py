"""The digit images and the network of the angle and attribute examples."""

import functools
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from ..pipeline.data.digits import load_digit_domains
from ..pipeline.data.domain import create_permutation

SAMPLE_COUNT, IMAGE_SIZE = 4000, 20


@functools.cache
def load_digits(data: Path, source: str, target: str) -> list[tuple[Tensor, Tensor]]:
    """Return the images and digits of fixed, random and disjoint subsets of both domains."""
    domains = [
        domain.select_samples(create_permutation(domain.sample_count, 0)[index::2][:SAMPLE_COUNT])
        for index, domain in enumerate(load_digit_domains(data, [source, target]))
    ]
    return [
        (F.interpolate(images / 255, IMAGE_SIZE, mode="bilinear", antialias=True), digits)
        for images, digits in domains
    ]


def create_network(in_channels: int, output_count: int) -> nn.Module:
    layers: list[nn.Module] = []
    for out_channels in (16, 32, 32):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        in_channels = out_channels
    hidden_layers = nn.Flatten(), nn.Linear(32 * 3 * 3, 64), nn.ReLU()
    return nn.Sequential(*layers, *hidden_layers, nn.Linear(64, output_count))
