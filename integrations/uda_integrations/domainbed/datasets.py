"""The papers' data sets that DomainBed lacks, and pairs of one source and one target."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from domainbed import datasets
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms
from torchvision.datasets import MNIST, SVHN, USPS

from ..images import list_images, read_image

Hparams = dict[str, Any]


def _read_digits(name: str, root: str, train: bool) -> tuple[Tensor, Tensor]:
    if name == "SVHN":
        svhn = SVHN(root, "train" if train else "test", download=True)
        return torch.as_tensor(svhn.data), torch.as_tensor(svhn.labels)
    split = {"MNIST": MNIST, "USPS": USPS}[name](root, train, download=True)
    return torch.as_tensor(split.data)[:, None], torch.as_tensor(split.targets)


class _DigitsDataset(datasets.MultipleDomainDataset):
    """Train and test sets pooled, and scaled to [-1, 1]."""

    N_WORKERS = 0

    def __init__(self, root: str, test_envs: Sequence[int], hparams: Hparams) -> None:
        if root is None:
            raise ValueError("Expected a data directory, got None. Pass --data_dir.")
        self.input_shape, self.num_classes, self.datasets = self.INPUT_SHAPE, 10, []
        channels, *size = self.input_shape
        for name in self.ENVIRONMENTS:
            splits = zip(*(_read_digits(name, root, train) for train in (True, False)), strict=True)
            images, labels = map(torch.cat, splits)
            images = F.interpolate(images / 127.5 - 1, size, mode="bilinear")
            self.datasets.append(TensorDataset(images.expand(-1, channels, -1, -1), labels))


class MNISTUSPS(_DigitsDataset):
    ENVIRONMENTS = ("MNIST", "USPS")
    INPUT_SHAPE = (1, 28, 28)


class SVHNMNIST(_DigitsDataset):
    ENVIRONMENTS = ("SVHN", "MNIST")
    INPUT_SHAPE = (3, 32, 32)


class _ImageDataset(Dataset[tuple[Tensor, int]]):
    def __init__(self, directory: Path, transform: Callable[[Any], Tensor]) -> None:
        files = [file for file in list_images(directory) if file.class_name is not None]
        self.classes = sorted({str(file.class_name) for file in files})
        if not self.classes:
            raise FileNotFoundError(f"Expected {directory}/<class>/<image>, found none.")
        self.samples = [(path, self.classes.index(str(name))) for path, name in files]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(read_image(path)), label


class _ImageDirectoryDataset(datasets.MultipleDomainDataset):
    """Reads a data set's official layout, with the upstream preprocessing and augmentation."""

    CHECKPOINT_FREQ = 300
    DIRECTORY: str
    URL: str

    def __init__(self, root: str, test_envs: Sequence[int], hparams: Hparams) -> None:
        self.input_shape, self.datasets = (3, 224, 224), []
        for index, name in enumerate(self.ENVIRONMENTS):
            directory = Path(root or ".") / self.DIRECTORY / name
            if not directory.is_dir():
                raise FileNotFoundError(
                    f"Expected {directory}/<class>/<image>. Get it from {self.URL}"
                )
            augment = hparams["data_augmentation"] and index not in test_envs
            self.datasets.append(_ImageDataset(directory, _build_transform(augment)))
        classes = [environment.classes for environment in self.datasets]
        if any(names != classes[0] for names in classes):
            raise ValueError(f"Expected the same class directories in each domain, got {classes}.")
        self.num_classes = len(classes[0])


def _build_transform(augment: bool) -> transforms.Compose:
    augmentations = [
        transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
        transforms.RandomGrayscale(),
    ]
    preprocessing = [
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    ]
    return transforms.Compose(
        (augmentations if augment else [transforms.Resize((224, 224))]) + preprocessing
    )


class Office31(_ImageDirectoryDataset):
    ENVIRONMENTS = ("amazon", "dslr", "webcam")
    DIRECTORY, URL = "office31", "https://faculty.cc.gatech.edu/~judy/domainadapt/"


class VisDA17(_ImageDirectoryDataset):
    ENVIRONMENTS = ("train", "validation")
    DIRECTORY, URL = "visda17", "https://github.com/VisionLearningGroup/taskcv-2017-public"


def register_datasets() -> None:
    for dataset in (MNISTUSPS, SVHNMNIST, Office31, VisDA17):
        _add_dataset(dataset.__name__, dataset)


def register_pair(name: str) -> None:
    """`Set:source:target` has those two environments of `Set`, as 0 and 1."""
    base_name, *environments = name.split(":")
    if base_name not in datasets.DATASETS:
        raise ValueError(f"Expected a data set among {datasets.DATASETS}, got {base_name!r}.")
    base = datasets.get_dataset_class(base_name)
    if len(environments) != 2 or len(set(environments) & set(base.ENVIRONMENTS)) != 2:
        raise ValueError(
            f"Expected {base_name}:source:target with two of {base.ENVIRONMENTS}, got {name!r}."
        )
    indices = [base.ENVIRONMENTS.index(environment) for environment in environments]

    class Pair(datasets.MultipleDomainDataset):
        ENVIRONMENTS = environments
        N_STEPS, CHECKPOINT_FREQ, N_WORKERS = base.N_STEPS, base.CHECKPOINT_FREQ, base.N_WORKERS

        def __init__(self, root: str, test_envs: Sequence[int], hparams: Hparams) -> None:
            full_dataset = base(root, [indices[env] for env in test_envs], hparams)
            self.input_shape, self.num_classes = full_dataset.input_shape, full_dataset.num_classes
            self.datasets = [full_dataset[index] for index in indices]

    _add_dataset(name, Pair)


def _add_dataset(name: str, dataset: type) -> None:
    setattr(datasets, name, dataset)
    if name not in datasets.DATASETS:
        datasets.DATASETS.append(name)
