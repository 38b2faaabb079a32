"""Lazy loaders, whose batches depend only on the seed, the rank and the step."""

import collections
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from ..images import read_image
from .inputs import Sample

type Transform = Callable[[Any], Tensor]

_VALIDATION_STRIDE = 10


class ImageDataset(Dataset[tuple[Tensor, int, int]]):
    """Indexed by a sample's index and the seed of its augmentation."""

    def __init__(self, samples: Sequence[Sample], transform: Transform, image_size: int) -> None:
        self.samples, self.transform, self.image_size = samples, transform, image_size

    def __getitem__(self, key: tuple[int, float]) -> tuple[Tensor, int, int]:
        path, label, domain = self.samples[key[0]]
        random.seed(key[1])  # timm's crop draws from this generator.
        return self.transform(read_image(path, self.image_size)), label, domain


class EndlessSampler(Sampler[tuple[int, float]]):
    """Repeats shuffled passes over the samples.

    Args:
        sample_count: The size of the data set.
        get_start: Returns the seed and the number of samples that earlier steps have drawn.
    """

    def __init__(self, sample_count: int, get_start: Callable[[], tuple[str, int]]) -> None:
        self.sample_count, self.get_start = sample_count, get_start

    def __iter__(self) -> Iterator[tuple[int, float]]:
        seed, position = self.get_start()
        first_epoch, offset = divmod(position, self.sample_count)
        for epoch in itertools.count(first_epoch):
            generator = random.Random(f"{seed} {epoch}")
            order = generator.sample(range(self.sample_count), self.sample_count)
            yield from itertools.islice(((x, generator.random()) for x in order), offset, None)
            offset = 0


def create_loader(
    dataset: ImageDataset, batch_size: int, worker_count: int, sampler: EndlessSampler | None = None
) -> DataLoader[Any]:
    """Without `sampler`, the loader reads every sample once, in order."""
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler or [(index, 0) for index in range(len(dataset.samples))],
        num_workers=worker_count,
        pin_memory=torch.cuda.is_available(),
        generator=torch.Generator(),
    )


def split_source(samples: Sequence[Sample], max_count: int) -> tuple[list[Sample], list[Sample]]:
    """Hold out every tenth sample of each class, and at most `max_count` of all."""
    counts, training, validation = collections.Counter[int](), list[Sample](), list[Sample]()
    for sample in random.Random(0).sample(list(samples), len(samples)):
        counts[sample.label] += 1
        is_held_out = counts[sample.label] % _VALIDATION_STRIDE == 0 and len(validation) < max_count
        (validation if is_held_out else training).append(sample)
    return training, validation


def limit_classes(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Return the first `max_count` samples of each class."""
    counts, selected = collections.Counter[int](), []
    for sample in samples:
        counts[sample.label] += 1
        if counts[sample.label] <= max_count:
            selected.append(sample)
    return selected
