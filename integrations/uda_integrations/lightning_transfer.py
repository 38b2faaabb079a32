"""Send a target batch through the batch-transfer hooks that Lightning applies to the source."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from uda_regularizers._torch_compat import tree_leaves, tree_map_only
from uda_regularizers.data.model_call import is_label_name


class TargetTransfer:
    """Applies the three transfer hooks of the module or the data module to a target batch.

    The hooks expect the structure of a source batch, so they get zeros for the items that the
    target lacks, such as labels. No callback receives a source batch before those hooks, so
    until `remove` this object wraps the preceding call, the precision plugin's `convert_input`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._plugin = trainer, trainer.precision_plugin
        self._convert_input = self._plugin.convert_input
        self._source_batch: Any = None
        vars(self._plugin)["convert_input"] = self._record_source_batch

    def remove(self) -> None:
        vars(self._plugin).pop("convert_input", None)
        self._source_batch = None

    def __call__(self, batch: Any) -> Any:
        source = self._source_batch
        if isinstance(source, Mapping) and not isinstance(batch, Mapping):
            keys = [key for key in source if not is_label_name(key)]
            input_key = max(keys, key=lambda key: getattr(source[key], "ndim", 0))
            result = self({input_key: batch[0] if isinstance(batch, tuple | list) else batch})
            return result.get(input_key, result) if isinstance(result, Mapping) else result
        if isinstance(source, Mapping):
            missing = {key: value for key, value in source.items() if key not in batch}
            result = self._run_hooks({**batch, **_create_placeholders(missing, batch)})
            if isinstance(result, Mapping):
                return {key: value for key, value in result.items() if key not in missing}
            return result
        if isinstance(source, tuple | list) and not isinstance(batch, Mapping):
            items = list(batch) if isinstance(batch, tuple | list) else [batch]
            placeholders = _create_placeholders(list(source[len(items) :]), items)
            result = self._run_hooks(items + placeholders if placeholders else batch)
            is_padded = placeholders and isinstance(result, tuple | list)
            return result[: len(items)] if is_padded else result
        return self._run_hooks(batch)

    def _record_source_batch(self, batch: Any) -> Any:
        # A hook may add or remove keys in place.
        self._source_batch = dict(batch) if isinstance(batch, Mapping) else batch
        return self._convert_input(batch)

    def _run_hooks(self, batch: Any) -> Any:
        """Call the transfer hooks in the order of Lightning's training loop."""
        module = self._trainer.lightning_module
        batch = module._on_before_batch_transfer(self._convert_input(batch), dataloader_idx=0)
        return self._trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def _create_placeholders[Tree](source_items: Tree, batch: Any) -> Tree:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
    batch_size = len(tensors[0]) if tensors else 0
    return tree_map_only(
        Tensor,
        lambda item: torch.zeros(batch_size, *item.shape[1:], dtype=item.dtype),
        source_items,
    )
