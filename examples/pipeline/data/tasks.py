"""Loading a task's training and held-out splits by task name.

A name is `[family-]source[+source...]-target`: `usps-mnist`, `rotated-0+15+30-60`,
`office31-amazon-webcam`. If the target is also a source, the task has no domain shift.
"""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import torch

from ..catalog import IMAGE_BENCHMARKS, SENSOR_NETWORKS
from ..settings import Settings
from . import digits, images, sensors
from .domain import DataError, Domain, create_permutation
from .features import load_cached_features

HELD_OUT_FRACTION = 0.2
_RARE_FRACTION = 1 / 15
# `udar.diagnose` requires four samples in each of the two splits.
_MIN_IMAGE_COUNT = 8


class Split(NamedTuple):
    train: Domain
    held_out: Domain


class Task(NamedTuple):
    sources: list[Split]
    target: Split
    class_names: list[str]


def parse_task_name(task: str) -> tuple[str, list[str]]:
    """Return the family, and the domain names with the target last."""
    components = task.split("-")
    has_family = components[0] in ("rotated", *IMAGE_BENCHMARKS, *SENSOR_NETWORKS)
    family = components.pop(0) if has_family else "digits"
    if len(components) != 2:
        raise DataError(
            "Expected a task like usps-mnist, rotated-0+15-45 or office31-amazon-webcam, "
            f"got {task!r}."
        )
    return family, [*components[0].split("+"), components[1]]


def load_task(settings: Settings, data_root: Path) -> Task:
    """Load `settings.task`. `settings.seed` determines the splits."""
    family, names = parse_task_name(settings.task)
    network = settings.network if settings.frozen else None
    ordered_domains, class_names = _read_domains(
        data_root, family, tuple(names), settings.image_size, network
    )
    domains = [
        domain.select_samples(create_permutation(domain.sample_count, settings.seed))
        for domain in ordered_domains
    ]
    if names[-1] in names[:-1]:
        duplicate_index = names.index(names[-1])
        domains[duplicate_index], domains[-1] = (
            domains[-1].select_samples(slice(offset, None, 2)) for offset in (0, 1)
        )
    if settings.imbalance > 1:
        domains[-1] = _subsample_classes(domains[-1], settings.imbalance, settings.seed)
    if settings.class_fraction < 1:
        is_kept = _select_classes(domains[-1], settings.class_fraction, settings.seed)
        domains[-1] = domains[-1].select_samples(is_kept)
    if settings.rare_class:
        class_names = ["common", "rare"]
        domains = [
            domain._replace(labels=_select_classes(domain, _RARE_FRACTION, settings.seed).long())
            for domain in domains
        ]
    if settings.unknown_fraction:
        domains, class_names = _hide_classes(domains, class_names, settings)
    *sources, target = (
        _split_domain(domain, name) for domain, name in zip(domains, names, strict=True)
    )
    if settings.transductive:
        target = Split(domains[-1], domains[-1])
    target_sample_count = max(1, round(settings.target_fraction * target.train.sample_count))
    target_train = target.train.select_samples(slice(target_sample_count))
    return Task(sources, target._replace(train=target_train), class_names)


def _compute_digest(directory: Path) -> str:
    """Hash the image paths and contents, so that features of other data are never reused."""
    hasher = hashlib.sha256()
    for path in (Path(file.path) for file in images.list_image_files(directory)):
        hasher.update(repr(path.relative_to(directory).parts).encode() + path.read_bytes())
    return hasher.hexdigest()[:16]


@functools.lru_cache(maxsize=8)
def _read_domains(
    data_root: Path, family: str, names: tuple[str, ...], image_size: int, network: str | None
) -> tuple[list[Domain], list[str]]:
    if family in ("rotated", "digits"):
        load_digits = (
            digits.load_rotated_mnist if family == "rotated" else digits.load_digit_domains
        )
        return load_digits(data_root, names), list("0123456789")
    if family in SENSOR_NETWORKS:
        class_names = [str(index + 1) for index in range(sensors.CLASS_COUNT)]
        return sensors.load_sensor_domains(data_root, family, names), class_names
    directories = [images.find_domain_directory(data_root, family, name) for name in names]
    class_names = images.list_class_names(directories[:-1])

    def load_domain(directory: Path) -> Domain:
        read_domain = functools.partial(
            images.read_image_directory, directory, class_names, image_size
        )
        if network is None:
            return read_domain()
        cache_key = repr((_compute_digest(directory), class_names, image_size))
        return load_cached_features(data_root, cache_key, network, read_domain)

    return [load_domain(directory) for directory in directories], class_names


def _split_domain(domain: Domain, name: str) -> Split:
    if domain.sample_count < _MIN_IMAGE_COUNT:
        raise DataError(
            f"Expected at least {_MIN_IMAGE_COUNT} images in {name}, got {domain.sample_count}."
        )
    held_out_count = max(int(HELD_OUT_FRACTION * domain.sample_count), _MIN_IMAGE_COUNT // 2)
    return Split(
        domain.select_samples(slice(held_out_count, None)),
        domain.select_samples(slice(held_out_count)),
    )


def _select_classes(domain: Domain, fraction: float, seed: int) -> torch.Tensor:
    """Return the mask of the samples in a random `fraction` of the classes, at least one."""
    if not domain.is_labelled:
        raise DataError("Expected a labelled target, because its classes are to be selected.")
    class_count = int(domain.labels.max()) + 1
    classes = create_permutation(class_count, seed)[: max(1, round(fraction * class_count))]
    return torch.isin(domain.labels, classes)


def _hide_classes(
    domains: list[Domain], class_names: list[str], settings: Settings
) -> tuple[list[Domain], list[str]]:
    """Remove random classes from the sources. In the target, their labels follow the others."""
    if not domains[-1].is_labelled or not 0 < settings.unknown_fraction < 1:
        raise DataError(
            "Expected a labelled target and unknown_fraction below 1, got "
            f"{settings.unknown_fraction}."
        )
    order = create_permutation(len(class_names), settings.seed)
    known_count = max(2, round((1 - settings.unknown_fraction) * len(class_names)))
    *sources, target = (
        domain._replace(labels=order.argsort()[domain.labels]) for domain in domains
    )
    sources = [source.select_samples(source.labels < known_count) for source in sources]
    return [*sources, target], [class_names[index] for index in order[:known_count]]


def _subsample_classes(domain: Domain, imbalance: float, seed: int) -> Domain:
    """Keep a fraction of each class that decreases geometrically from 1 to 1 / `imbalance`."""
    if not domain.is_labelled:
        raise DataError(f"Expected a labelled target, because {imbalance=} subsamples its classes.")
    class_count = int(domain.labels.max()) + 1
    keep_mask = torch.zeros(domain.sample_count, dtype=torch.bool)
    for rank, label in enumerate(create_permutation(class_count, seed)):
        indices = (domain.labels == label).nonzero().flatten()
        keep_count = max(1, round(len(indices) * imbalance ** (-rank / (class_count - 1))))
        keep_mask[indices[:keep_count]] = True
    domain = domain.select_samples(keep_mask)
    # Reshuffle: the remaining samples of rare classes have low indices, which the held-out split
    # is taken from.
    return domain.select_samples(create_permutation(domain.sample_count, seed))
