"""Run DomainBed's unmodified scripts in this process."""

import argparse
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch.utils.data
from torch.utils.data import DataLoader, TensorDataset

_add_argument = argparse.ArgumentParser.add_argument


def run_upstream_script(script: str, flags: Sequence[str]) -> None:
    """Run `domainbed.scripts.<script>` with `flags`. Every patch is undone on return.

    The scripts have no main(), read `sys.argv`, and replace the output streams.
    """
    with (
        mock.patch.multiple(sys, argv=[script, *flags], stdout=sys.stdout, stderr=sys.stderr),
        mock.patch.object(argparse.ArgumentParser, "add_argument", _add_escaped_argument),
        mock.patch.object(torch.utils.data, "DataLoader", LowMemoryDataLoader),
    ):
        try:
            runpy.run_module(f"domainbed.scripts.{script}", run_name="__main__")
        except Exception:
            traceback.print_exc()  # While sys.stderr still copies to the run's err.txt.
            raise SystemExit(1) from None
        finally:
            for stream in (sys.stdout, sys.stderr):
                if type(stream).__name__ == "Tee":
                    stream.file.close()  # type: ignore[union-attr]


def _add_escaped_argument(parser: argparse.ArgumentParser, *names: str, **options: Any) -> Any:
    """Escape the bare `%` in a help string of `train.py`, which argparse rejects."""
    if options.get("help"):
        options["help"] = re.sub(r"(?<!%)%(?![%(])", "%%", options["help"])
    return _add_argument(parser, *names, **options)


class LowMemoryDataLoader(DataLoader[Any]):
    """Limit the memory of loader workers: DomainBed keeps 8 alive for each split of each domain.

    A data set that is already in memory gets no workers. Any other gets at most one for each CPU.
    On Linux they are forked, because a `forkserver` worker imports its own copy of torch.
    """

    def __init__(self, dataset: Any, *args: Any, num_workers: int = 0, **options: Any) -> None:
        unsplit_dataset = dataset
        while hasattr(unsplit_dataset, "underlying_dataset"):
            unsplit_dataset = unsplit_dataset.underlying_dataset
        max_workers = 0 if isinstance(unsplit_dataset, TensorDataset) else os.cpu_count() or 1
        options["num_workers"] = min(num_workers, max_workers)
        if options["num_workers"] and sys.platform == "linux":
            options["multiprocessing_context"] = "fork"
        super().__init__(dataset, *args, **options)
