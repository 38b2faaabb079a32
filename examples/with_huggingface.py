"""The quickstart under the Hugging Face Trainer: python -m examples.with_huggingface"""

from typing import Any

import torch
from torch.utils.data import StackDataset
from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments, set_seed

from uda_integrations.huggingface import AdaptationTrainer

from .quickstart import BATCH_SIZE, load_datasets


def main(epochs: int = 60, output_directory: str = "runs/huggingface") -> float:
    set_seed(0)
    source: Any
    target: Any
    source, target = (dataset.tensors for dataset in load_datasets())
    config = ResNetConfig(
        num_channels=1, embedding_size=32, hidden_sizes=[64], depths=[2], layer_type="basic"
    )
    config.num_labels = 10
    model = ResNetForImageClassification(config)
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=epochs,
        learning_rate=5e-3,
        dataloader_drop_last=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    AdaptationTrainer(
        model,
        arguments,
        train_dataset=StackDataset(pixel_values=source[0], labels=source[1]),
        target_dataset=StackDataset(pixel_values=target[0]),
    ).train()
    images, labels = target
    return (model.cpu().eval()(images).logits.argmax(dim=1) == labels).float().mean().item()


if __name__ == "__main__":
    print(f"Target accuracy {main():.1%}")
