"""A Hugging Face `Trainer` that adapts to unlabelled target data."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import is_datasets_available
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import seed_worker

import uda_regularizers as udar

from .scoring import SCORE_KEY, compute_score

STATE_FILE = "uda_state.pt"


class AdaptationTrainer(Trainer):
    """A `Trainer` that logs `uda/<metric>`, and saves the adapter's state in each checkpoint.

    Args:
        *args: Passed to `Trainer`, as are other keywords.
        target_dataset: Unlabelled samples that the data collator turns into the model's inputs.
        regularizers: None means the recommended recipe.
        head: As for `attach`.
        task: As for `attach`.
        attach_options: Further keywords of `attach`, such as `forward`.

    Raises:
        ValueError: With `compute_loss_func` or DeepSpeed.

    Each evaluation adds the label-free `uda/score`, with `eval_dataset` as the source.

    A batch's `domains`, if it has that column, are its samples' source indices.
    """

    loss_is_scaled_for_ga = False

    def __init__(
        self,
        *args: Any,
        target_dataset: Dataset[Any] | None = None,
        regularizers: Sequence[udar.Regularizer] | None = None,
        head: nn.Module | str | None = None,
        task: str | None = None,
        attach_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise ValueError(
                "Expected a loss that is the batch mean, which compute_loss_func need not be. "
                "Override AdaptationTrainer.task_loss instead."
            )
        # task_loss takes no num_items_in_batch, so the Trainer need not count or gather it.
        self.model_accepts_loss_kwargs = False
        self.target_dataset = target_dataset
        self._options: dict[str, Any] = {"regularizers": regularizers, "head": head, "task": task}
        self._options |= attach_options or {}
        self._uses_model_loss = (
            "labels" in self.label_names
            and type(self).task_loss is AdaptationTrainer.task_loss
            and not self.args.label_smoothing_factor
            and self._options.get("forward") != "joint"
        )
        self.uda: udar.Adapter | None = None
        self._regularizer_parameters = nn.ParameterList()

    def task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a classifier's loss as a scalar batch mean. Subclasses may override it.

        Otherwise it serves only where the model's own loss cannot: with label smoothing, with
        `forward="joint"`, and for a model that takes no labels.
        """
        config = getattr(self.model, "config", None)
        if config is None or self.args.label_smoothing_factor:
            return F.cross_entropy(logits, labels, label_smoothing=self.args.label_smoothing_factor)
        return self.model.loss_function(labels, logits, config)  # type: ignore[union-attr, operator]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled:
            raise ValueError(
                "AdaptationTrainer does not support DeepSpeed, whose optimizer would not train the "
                "regularizers' parameters. Remove deepspeed= from TrainingArguments, and use DDP."
            )
        try:
            return super().train(*args, **kwargs)
        finally:
            if self.uda is not None:
                self.uda.detach()

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        # The only public call between the creation of the optimizer and the loading of its state.
        if self.uda is not None:
            self.uda.detach()
        model, optimizer = self.model, self.optimizer
        assert isinstance(model, nn.Module)
        assert optimizer is not None
        target = None if self.target_dataset is None else self.get_target_dataloader()
        self.uda = udar.attach(
            model, optimizer, target=target, total_steps=num_training_steps, **self._options
        )
        model_parameters = set(model.parameters())
        self._regularizer_parameters = nn.ParameterList(
            parameter
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter not in model_parameters
        )
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        *_: Any,
        **__: Any,
    ) -> Any:
        inputs = dict(inputs)
        domains = inputs.pop("domains", None)
        if self.uda is None or not model.training:
            return super().compute_loss(model, inputs, return_outputs)
        if "labels" not in inputs:
            raise ValueError(f"Expected source batches with labels, got the keys {list(inputs)}.")
        if self._uses_model_loss:
            outputs = model(**inputs)
            loss = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        else:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = self.task_loss(outputs["logits"], labels)
        loss = self.uda(loss, domains)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        if self.uda is not None and self.uda.can_diagnose and description == "Evaluation":
            score = torch.tensor(compute_score(self.uda, dataloader), device=self.args.device)
            # `metric_for_best_model` looks up its name with this prefix.
            key = f"{kwargs['metric_key_prefix']}_{SCORE_KEY}"
            assert output.metrics is not None
            output.metrics[key] = self.accelerator.reduce(score, "mean").item()
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.uda is not None and "loss" in logs:
            logs.update({f"uda/{name}": value.item() for name, value in self.uda.metrics.items()})
        if f"eval_{SCORE_KEY}" in logs:
            logs[SCORE_KEY] = logs[f"eval_{SCORE_KEY}"]
        super().log(logs, *args, **kwargs)

    def get_target_dataloader(self) -> DataLoader[Any]:
        """Return this process's shard of `target_dataset`, loaded as the training set is.

        Accelerate does not prepare it, because it would treat its end as the end of the epoch.
        """
        args = self.args
        dataset, collator = self._remove_unused_target_columns()
        seed = args.seed if args.data_seed is None else args.data_seed
        options: dict[str, Any] = {
            name: getattr(args, f"dataloader_{name}")
            for name in inspect.signature(DataLoader).parameters
            if hasattr(args, f"dataloader_{name}")
        }
        shard = args.world_size, args.process_index
        if isinstance(dataset, IterableDataset):
            drop_last = args.dataloader_drop_last
            dataset = IterableDatasetShard(dataset, self._train_batch_size, drop_last, *shard)
            dataset.set_epoch(0)
        else:
            options["sampler"] = DistributedSampler(dataset, *shard, seed=seed)
        return DataLoader(
            dataset,
            self._train_batch_size,
            collate_fn=collator,
            worker_init_fn=functools.partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            generator=torch.Generator().manual_seed(seed),
            **options,
        )

    def _remove_unused_target_columns(self) -> tuple[Any, Any]:
        """Return the target data set and its collator, one of which drops the unused columns."""
        dataset = self.target_dataset
        if is_datasets_available():
            import datasets

            if isinstance(dataset, datasets.Dataset):
                return self._remove_unused_columns(dataset, "target"), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, "target")

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(nn.ModuleList([model, self._regularizer_parameters]))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        modules = nn.ModuleList([model, self._regularizer_parameters])
        return super()._get_grad_norm(modules, grad_norm)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns: Any = list(dict.fromkeys([*(self._signature_columns or ()), "domains"]))
        self._signature_columns = columns

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.uda is not None and self.args.should_save:
            torch.save(self.uda.state_dict(), Path(output_dir) / STATE_FILE)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # A checkpoint of a plain Trainer has no such file, and the adapter stays as it is.
        if self.uda is not None and checkpoint and (path := Path(checkpoint) / STATE_FILE).exists():
            self.uda.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        super()._load_optimizer_and_scheduler(checkpoint)
