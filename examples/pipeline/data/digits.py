"""MNIST and its rotations, USPS, SVHN, MNIST-M and SynthDigits. Train and test sets are pooled."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torchvision import datasets
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from .domain import DataError, Domain, concatenate_domains, create_permutation
from .images import list_image_files, read_images

ANGLES = ("0", "15", "30", "45", "60", "75")
DATASET_NAMES = ("mnist", "usps", "svhn", "mnistm", "synth")

_MNIST_TRAIN_SIZE = 60_000
_GANIN_URL = "https://yaroslav.ganin.net/"


def load_rotated_mnist(data_root: Path, angles: Sequence[str]) -> list[Domain]:
    """Return the domains for `angles`.

    As in DomainBed, all 70,000 digits are shuffled and partitioned into six domains.
    """
    if unknown_angles := set(angles) - set(ANGLES):
        raise DataError(f"Expected angles among {ANGLES}, got {sorted(unknown_angles)}.")
    mnist = _read_mnist(data_root)
    permutation = create_permutation(mnist.sample_count, seed=0)
    partitions = [
        mnist.select_samples(permutation[ANGLES.index(angle) :: len(ANGLES)]) for angle in angles
    ]
    return [
        partition._replace(images=rotate(partition.images, int(angle), InterpolationMode.BILINEAR))
        for partition, angle in zip(partitions, angles, strict=True)
    ]


def load_digit_domains(data_root: Path, names: Sequence[str]) -> list[Domain]:
    """Return 28 px greyscale images if `names` has only MNIST and USPS, and otherwise 32 px RGB."""
    if unknown_names := set(names) - set(DATASET_NAMES):
        raise DataError(
            f"Expected digit datasets among {DATASET_NAMES}, got {sorted(unknown_names)}."
        )
    readers = {"mnist": _read_mnist, "usps": _read_usps, "svhn": _read_svhn, "synth": _read_synth}
    domains = {name: readers[name](data_root) for name in names if name in readers}
    if "mnistm" in names:
        domains["mnistm"], mnist_indices = _read_mnist_m(data_root)
        if "mnist" in domains:
            # MNIST-M is derived from MNIST, so no digit may appear in both domains.
            keep_mask = torch.ones(domains["mnist"].sample_count, dtype=torch.bool)
            keep_mask[mnist_indices] = False
            domains["mnist"] = domains["mnist"].select_samples(keep_mask)
    channels, image_size = (1, 28) if set(names) <= {"mnist", "usps"} else (3, 32)
    return [_resize_images(domains[name], channels, image_size) for name in names]


def _resize_images(domain: Domain, channels: int, image_size: int) -> Domain:
    images = domain.images
    if images.shape[-1] != image_size:
        images = F.interpolate(images, image_size, mode="bilinear")
    return domain._replace(images=images.expand(-1, channels, -1, -1).contiguous())


def _read_torchvision_splits(
    name: str, read_split: Callable[[bool], Domain], expected_paths: str
) -> Domain:
    try:
        return concatenate_domains([read_split(True), read_split(False)])
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"Cannot download {name}. Save it as {expected_paths}. Cause: {error}"
        ) from None


def _read_mnist(data_root: Path) -> Domain:
    def read_split(train: bool) -> Domain:
        dataset = datasets.MNIST(data_root, train, download=True)
        return Domain(dataset.data[:, None], dataset.targets)

    return _read_torchvision_splits(
        "MNIST", read_split, f"{data_root}/MNIST/raw/*-ubyte (decompressed)"
    )


def _read_usps(data_root: Path) -> Domain:
    def read_split(train: bool) -> Domain:
        dataset = datasets.USPS(data_root, train, download=True)
        return Domain(torch.from_numpy(dataset.data)[:, None], torch.tensor(dataset.targets))

    return _read_torchvision_splits("USPS", read_split, f"{data_root}/usps.bz2 and usps.t.bz2")


def _read_svhn(data_root: Path) -> Domain:
    def read_split(train: bool) -> Domain:
        path = data_root / f"{'train' if train else 'test'}_32x32.mat"
        if not path.exists():
            datasets.SVHN(data_root, "train" if train else "test", download=True)
        return _read_mat(path)

    return _read_torchvision_splits(
        "SVHN", read_split, f"{data_root}/train_32x32.mat and test_32x32.mat"
    )


def _read_synth(data_root: Path) -> Domain:
    paths = [data_root / "SynthDigits" / f"synth_{split}_32x32.mat" for split in ("train", "test")]
    if not all(path.exists() for path in paths):
        raise DataError(
            f"Expected {paths[0]} and {paths[1]}. Download SynthDigits from {_GANIN_URL}"
        )
    return concatenate_domains([_read_mat(path) for path in paths])


def _read_mat(path: Path) -> Domain:
    from scipy.io import loadmat

    content = loadmat(path)
    labels = torch.from_numpy(content["y"].astype("int64")).flatten() % 10
    return Domain(torch.from_numpy(content["X"]).permute(3, 2, 0, 1), labels)


def _read_mnist_m(data_root: Path) -> tuple[Domain, torch.Tensor]:
    """Return the test set and the first half of the train set, and their indices in MNIST."""
    directory = data_root / "mnist_m"
    entries = []
    for split, offset in (("train", 0), ("test", _MNIST_TRAIN_SIZE)):
        label_file = directory / f"mnist_m_{split}_labels.txt"
        if label_file.exists():
            lines = [line.split() for line in label_file.read_text().splitlines() if line.strip()]
            samples = [(directory / f"mnist_m_{split}" / name, int(label)) for name, label in lines]
        elif (directory / split).is_dir():
            samples = [
                (Path(path), int(str(name))) for path, name in list_image_files(directory / split)
            ]
        else:
            raise DataError(
                f"Expected {label_file} and mnist_m_{split}/, or {directory}/{split}/<digit>/"
                f"<index>.png. Download MNIST-M from {_GANIN_URL}"
            )
        index_limit = _MNIST_TRAIN_SIZE // 2
        entries += [
            (offset + int(path.stem), path, label)
            for path, label in samples
            if int(path.stem) < index_limit
        ]
    mnist_indices, paths, labels = zip(*sorted(entries), strict=True)
    return Domain(read_images(paths, 32), torch.tensor(labels)), torch.tensor(mnist_indices)
