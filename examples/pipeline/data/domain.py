"""The images and labels of one domain, as tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

UNLABELLED = -1


class DataError(Exception):
    """A dataset is missing or unreadable. The message states the fix."""


class Domain(NamedTuple):
    images: Tensor
    """uint8 (n, channels, height, width), or float for frozen features and sensors."""
    labels: Tensor

    def select_samples(self, indices: Tensor | slice) -> "Domain":
        return Domain(self.images[indices], self.labels[indices])

    @property
    def sample_count(self) -> int:
        return len(self.labels)

    @property
    def is_labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).all())


def concatenate_domains(domains: list[Domain]) -> Domain:
    return Domain(*(torch.cat(tensors) for tensors in zip(*domains, strict=True)))


def create_permutation(length: int, seed: int) -> Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))
