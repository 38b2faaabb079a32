"""Derive the loader that the target stream iterates from the user's, which is not modified."""

import inspect
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._torch_compat import clear_loader_iterator

# Smaller target batches are enlarged to the source's size, unless that is as small.
_MIN_BATCH_SIZE = 16
_RANDOM_SAMPLERS = DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
_SAMPLING_OPTIONS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler")


def choose_batch_size(loader: Any, source_size: int) -> int | None:
    """Return the batch size that `loader` should be rebuilt with, or None to keep its own."""
    return (
        source_size
        if _is_rebuildable(loader) and is_too_small(loader.batch_size, source_size)
        else None
    )


def is_too_small(batch_size: int, source_size: int) -> bool:
    return batch_size < min(source_size, _MIN_BATCH_SIZE)


def yields_random_batches(loader: Any) -> bool:
    """Return whether the result of `rebuild_loader` is known to be in random order."""
    if not _is_rebuildable(loader):
        return False
    # torchdata has a RandomSampler that is no subclass of torch's.
    is_random = type(loader.sampler).__name__ == "RandomSampler"
    return is_random or is_sequential(loader) or isinstance(loader.sampler, _RANDOM_SAMPLERS)


def is_sequential(loader: Any) -> bool:
    """Return whether `rebuild_loader` would shuffle `loader`, whose data may be sorted by class."""
    if not _is_rebuildable(loader):
        return False
    sampler = loader.sampler
    return type(sampler) is SequentialSampler or (
        type(sampler) is DistributedSampler and not sampler.shuffle
    )


def rebuild_loader(loader: Any, batch_size: int | None = None) -> Any:
    """Return a loader like `loader`, but shuffled if it is sequential, and with `batch_size`."""
    if batch_size is None and not is_sequential(loader):
        return loader
    dataset, sampler = loader.dataset, loader.sampler
    options = {
        name: getattr(loader, name)
        for name in inspect.signature(type(loader)).parameters
        if name not in _SAMPLING_OPTIONS and hasattr(loader, name)
    }
    if type(sampler) is SequentialSampler:
        options["shuffle"] = True
    elif is_sequential(loader):
        shard = sampler.num_replicas, sampler.rank
        options["sampler"] = DistributedSampler(dataset, *shard, seed=sampler.seed)
    else:
        options["sampler"] = sampler
    # With drop_last, a batch larger than the data set would leave no batch at all.
    return type(loader)(dataset, min(batch_size or loader.batch_size, len(sampler)), **options)


def _is_rebuildable(loader: Any) -> bool:
    """Only the library classes are known to be defined by their constructor's arguments."""
    return (
        issubclass(type(loader), DataLoader)
        and type(loader).__module__.startswith(("torch.", "torchdata."))
        and loader.batch_size is not None
        and hasattr(loader.sampler, "__len__")
        and len(loader) > 0
    )


def unshare_iterator(batches: Any) -> Any:
    """Return `batches`, or a shallow copy if `iter(batches)` elsewhere would disturb our position.

    A persistent or stateful `DataLoader` keeps one iterator for all its users. It may also be an
    attribute of a wrapper, such as timm's `PrefetchLoader`.
    """
    attributes = getattr(batches, "__dict__", {})
    loaders = {name: value for name, value in attributes.items() if _keeps_iterator(value)}
    if not (loaders or _keeps_iterator(batches)):
        return batches
    # copy.copy would call the __reduce__ of a wrapper, which may rebuild its loader.
    duplicate = object.__new__(type(batches))
    vars(duplicate).update(attributes)
    vars(duplicate).update({name: unshare_iterator(value) for name, value in loaders.items()})
    if _keeps_iterator(duplicate):
        clear_loader_iterator(duplicate)
    return duplicate


def _keeps_iterator(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader) and (
        loader.persistent_workers or hasattr(loader, "state_dict")
    )
