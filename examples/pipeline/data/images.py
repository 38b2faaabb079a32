"""Image directories: Office-31, Office-Caltech-10, Office-Home and VisDA-17."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from uda_integrations.images import ImageError, ImageFile, list_images, read_image

from ..catalog import IMAGE_BENCHMARKS
from .domain import UNLABELLED, DataError, Domain


def find_domain_directory(data_root: Path, benchmark: str, domain: str) -> Path:
    directory_name, domains, url = IMAGE_BENCHMARKS[benchmark]
    if domain not in domains:
        raise DataError(f"Expected a {benchmark} domain among {list(domains)}, got {domain!r}.")
    directory = data_root / directory_name / domains[domain]
    if not directory.is_dir():
        raise DataError(f"Expected {directory}/<class>/<image>. Download {benchmark} from {url}")
    return directory


def list_image_files(directory: Path) -> list[ImageFile]:
    if not (files := list_images(directory)):
        raise DataError(f"Expected image files under {directory}, found none.")
    return files


def list_class_names(source_directories: Sequence[Path]) -> list[str]:
    class_names = set()
    for directory in source_directories:
        for path, class_name in list_image_files(directory):
            if class_name is None:
                raise DataError(
                    f"Expected source images as {directory}/<class>/<image>, got {path}."
                )
            class_names.add(class_name)
    return sorted(class_names)


def read_image_directory(directory: Path, class_names: Sequence[str], image_size: int) -> Domain:
    """Read all images. An image is labelled if its class directory is in `class_names`."""
    files = list_image_files(directory)
    label_by_name: dict[str | None, int] = {name: label for label, name in enumerate(class_names)}
    labels = [label_by_name.get(file.class_name, UNLABELLED) for file in files]
    return Domain(read_images([Path(x.path) for x in files], image_size), torch.tensor(labels))


def read_images(paths: Sequence[Path], image_size: int) -> Tensor:
    images = torch.empty(len(paths), 3, image_size, image_size, dtype=torch.uint8)
    with ThreadPoolExecutor() as executor:
        for index, image in enumerate(
            executor.map(lambda path: _read_image(path, image_size), paths)
        ):
            images[index] = image
    return images


def _read_image(path: Path, image_size: int) -> Tensor:
    try:
        image = read_image(path)
    except ImageError as error:
        raise DataError(str(error)) from None
    return pil_to_tensor(image.resize((image_size, image_size), Image.Resampling.BILINEAR))
