"""The overhead of each integration over the same workload with a direct `attach` call."""

import functools

import lightning
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, StackDataset

import uda_regularizers as udar
from uda_integrations.domainbed import register
from uda_integrations.huggingface import AdaptationTrainer
from uda_integrations.lightning import Adaptation

from .steps import format_milliseconds

pytestmark = pytest.mark.speed

STEP_COUNT, BATCH_SIZE = 6, 32


def create_data():
    images = torch.randn(STEP_COUNT * BATCH_SIZE, 3, 64, 64)
    return images, torch.arange(len(images)) % 10


def report_overhead(benchmark_interleaved, report_result, name, run_training, max_ratio):
    times = benchmark_interleaved(
        integration=functools.partial(run_training, True),
        direct=functools.partial(run_training, False),
        rounds=5,
    )
    label = f"{name} over a direct attach"
    report_result(
        label,
        times["integration"] / times["direct"],
        at_most=max_ratio,
        note=format_milliseconds(times),
    )


class ClassifierModule(lightning.LightningModule):
    def __init__(self, model, target):
        super().__init__()
        self.model, self.target, self.uda = model, target, []

    def training_step(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        return self.uda[0](loss) if self.uda else loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.0)
        if self.target:
            self.uda.append(udar.attach(self.model, optimizer, target=self.target))
        return optimizer

    def on_fit_end(self):
        for uda in self.uda:
            uda.detach()


def test_lightning_overhead(benchmark_interleaved, report_result):
    model, (images, labels) = timm.create_model("resnet18", num_classes=10), create_data()
    target, source = images.split(BATCH_SIZE), DataLoader(StackDataset(images, labels), BATCH_SIZE)
    logging_options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}

    def run_training(use_integration):
        options = {
            "callbacks": [Adaptation(target)] * use_integration,
            "enable_checkpointing": False,
        }
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **options, **logging_options)
        trainer.fit(ClassifierModule(model, None if use_integration else target), source)

    report_overhead(benchmark_interleaved, report_result, "Lightning callback", run_training, 1.03)


class DirectAttachTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, *_, **__):
        return self.uda(F.cross_entropy(model(inputs["pixel_values"]).logits, inputs["labels"]))


def test_huggingface_overhead(benchmark_interleaved, report_result, tmp_path):
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, num_labels=10)
    model, (images, labels) = transformers.ResNetForImageClassification(config), create_data()
    source, target = (
        StackDataset(pixel_values=images, labels=labels),
        StackDataset(pixel_values=images),
    )
    options = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.0}
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=BATCH_SIZE, max_steps=STEP_COUNT, **options
    )

    def run_training(use_integration):
        if use_integration:
            AdaptationTrainer(model, arguments, train_dataset=source, target_dataset=target).train()
            return
        trainer = DirectAttachTrainer(model, arguments, train_dataset=source)
        trainer.create_optimizer()
        trainer.uda = udar.attach(model, trainer.optimizer, target=DataLoader(target, BATCH_SIZE))
        trainer.train()
        trainer.uda.detach()

    report_overhead(
        benchmark_interleaved, report_result, "Hugging Face trainer", run_training, 1.03
    )


@pytest.mark.parametrize("name", ["KL_CL", "MIAN_Gamma"])
def test_domainbed_overhead(benchmark_interleaved, report_result, name):
    pytest.importorskip("domainbed", reason="needs a DomainBed checkout on PYTHONPATH")
    register()
    from domainbed import algorithms, hparams_registry

    hparams = hparams_registry.default_hparams(name, "RotatedMNIST")
    algorithm, replica = (getattr(algorithms, name)((1, 28, 28), 10, 1, hparams) for _ in range(2))
    images, target, labels = *torch.randn(2, BATCH_SIZE, 1, 28, 28), torch.arange(BATCH_SIZE) % 10
    optimizer = torch.optim.Adam(replica.network.parameters())
    uda = udar.attach(replica.network, optimizer, target=[target], regularizers=replica.terms)

    def run_training(use_integration):
        if use_integration:
            algorithm.update([(images, labels)], [target])
            return
        optimizer.zero_grad()
        uda(F.cross_entropy(replica.network(images), labels)).backward()
        optimizer.step()

    report_overhead(
        benchmark_interleaved, report_result, f"DomainBed's {name}.update", run_training, 1.05
    )
