"""Every task through Lightning and the Transformers trainer."""

import math

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from tests.tasks.problems import TASK_NAMES, compute_loss, create_batches, create_model
from tests.tasks.test_positions import TEXT_SIZES
from uda_integrations.huggingface import AdaptationTrainer
from uda_integrations.lightning import Adaptation


@pytest.mark.parametrize("task", TASK_NAMES)
def test_lightning_adapts_and_scores(task):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = create_model(task)

        def training_step(self, batch):
            return compute_loss(task, self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    callback = Adaptation(create_batches(task, shift=0.01))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[callback], accelerator="cpu", **options)
    source = DataLoader(create_batches(task, count=50), batch_size=None)
    trainer.fit(Module(), source, DataLoader(create_batches(task), None))
    assert callback.uda.task.name == task
    assert not callback.uda.regularizers[0].is_warming_up
    assert trainer.callback_metrics["uda/score"] > 1


def create_samples(count, create_labels):
    samples = [{"input_ids": torch.randint(1, 30, (3 + x % 5,)).tolist()} for x in range(count)]
    return [sample | {"labels": create_labels(sample["input_ids"])} for sample in samples]


def pad_samples(samples):
    def pad_column(name, value):
        rows = [torch.tensor(sample[name]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    batch = {"input_ids": pad_column("input_ids", 0)}
    batch["attention_mask"] = (batch["input_ids"] > 0).long()
    labels = [sample["labels"] for sample in samples]
    return batch | {
        "labels": pad_column("labels", -100) if type(labels[0]) is list else torch.tensor(labels)
    }


@pytest.mark.parametrize(
    ("task", "output_count", "create_labels"),
    [
        ("multiclass", 3, lambda tokens: tokens[0] % 3),
        ("multilabel", 2, lambda tokens: [float(token > 9) for token in tokens[:2]]),
        ("regression", 1, lambda tokens: tokens[0] / 7),
        ("segmentation", 3, lambda tokens: [token % 3 for token in tokens]),
    ],
)
def test_transformers_trainer_adapts_and_scores_text(task, output_count, create_labels, tmp_path):
    config = transformers.BertConfig(**TEXT_SIZES, intermediate_size=8, num_labels=output_count)
    kind = "Token" if task == "segmentation" else "Sequence"
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=6, eval_strategy="steps", eval_steps=6, use_cpu=True, report_to=[]
    )
    source, target = (create_samples(count, create_labels) for count in (32, 24))
    trainer = AdaptationTrainer(
        getattr(transformers, f"BertFor{kind}Classification")(config),
        arguments,
        data_collator=pad_samples,
        train_dataset=source,
        eval_dataset=source,
        target_dataset=target,
    )
    trainer.train()
    assert trainer.uda.task.name == task
    (score,) = [entry["uda/score"] for entry in trainer.state.log_history if "uda/score" in entry]
    assert math.isfinite(score)


def test_transformers_trainer_adapts_a_segmentation_model(tmp_path):
    config = transformers.SegformerConfig(num_labels=3, depths=[1] * 4)
    labels = torch.randint(3, (32, 32))
    samples = [{"pixel_values": image, "labels": labels} for image in torch.randn(8, 3, 32, 32)]
    trainer = AdaptationTrainer(
        transformers.SegformerForSemanticSegmentation(config),
        transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[]),
        train_dataset=samples,
        target_dataset=[{"pixel_values": image} for image in torch.randn(8, 3, 32, 64)],
    )
    trainer.train()
    assert (trainer.uda.task.name, trainer.uda.step) == ("segmentation", 2)
