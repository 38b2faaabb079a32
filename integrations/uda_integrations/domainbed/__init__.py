"""Register this library's algorithms and data sets in an unmodified DomainBed checkout."""

import functools
import importlib
from collections.abc import Iterable

_INSTALL_HINTS = {
    "domainbed": "DomainBed is not importable. Clone https://github.com/facebookresearch/DomainBed "
    "and put the clone's root directory on PYTHONPATH.",
    "wilds": "DomainBed's datasets.py imports wilds, which is missing. Run: pip install wilds",
}


class MissingDomainBedError(ImportError):
    """DomainBed, or a package that it needs, is not importable."""


def register(pairs: Iterable[str] = ()) -> None:
    """Add the algorithms, hyperparameters and data sets to DomainBed. This is idempotent.

    Args:
        pairs: Data sets of one source and one target to add, like "RotatedMNIST:0:45". Names
            without a colon are skipped.

    Raises:
        ImportError: If DomainBed or one of its dependencies is missing.
        ValueError: If a pair names an unknown data set or environment.
    """
    _register_once()
    from .algorithms import register_unlisted_algorithms
    from .datasets import register_pair

    register_unlisted_algorithms()
    for name in pairs:
        if ":" in name:
            register_pair(name)


@functools.cache
def _register_once() -> None:
    try:
        importlib.import_module("domainbed.datasets")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        hint = _INSTALL_HINTS.get(
            package, f"DomainBed needs {package}, which is missing. Install it."
        )
        raise MissingDomainBedError(hint) from None
    from . import algorithms, datasets, hparams

    algorithms.register_listed_algorithms()
    datasets.register_datasets()
    hparams.register_hparams()
