"""Gas sensor drift (Vergara et al. 2012) and UCI HAR in AdaTime's windows (Ragab et al. 2023)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from .domain import DataError, Domain, concatenate_domains

CLASS_COUNT = 6


def load_sensor_domains(data_root: Path, family: str, names: Sequence[str]) -> list[Domain]:
    """Return the domains, each feature or channel standardized by the first one's statistics."""
    read_domain, pattern = {
        "gas": (_read_gas_batch, "gas/batch{}.csv"),
        "har": (_read_har_subject, "har/subject{}.npz"),
    }[family]
    paths = [data_root / pattern.format(name) for name in names]
    if missing_paths := [str(path) for path in paths if not path.is_file()]:
        raise DataError(f"Expected the files {missing_paths}. docs/pipeline.md has their format.")
    domains = [read_domain(path) for path in paths]
    dimensions = (0, *range(2, domains[0].images.ndim))
    std, mean = torch.std_mean(domains[0].images, dimensions, keepdim=True)
    return [domain._replace(images=(domain.images - mean) / std) for domain in domains]


def _read_gas_batch(path: Path) -> Domain:
    table = torch.from_numpy(np.loadtxt(path, np.float32, delimiter=",", skiprows=1))
    return Domain(table[:, 1:], table[:, 0].long() - 1)


def _read_har_subject(path: Path) -> Domain:
    with np.load(path) as arrays:
        return concatenate_domains([
            Domain(
                torch.from_numpy(arrays[f"{split}_samples"]).float(),
                torch.from_numpy(arrays[f"{split}_labels"]).long(),
            )
            for split in ("train", "test")
        ])  # fmt: skip
