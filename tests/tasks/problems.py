"""A small model, a loss and seeded batches for each task."""

import torch
import torch.nn.functional as F
from torch import nn

TASK_NAMES = ("binary", "multilabel", "regression", "segmentation")
IGNORE_INDEX = 255


def create_model(task):
    if task == "segmentation":
        return nn.Sequential(
            nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1)
        )
    output_count = 3 if task == "multilabel" else 1
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, output_count))


def create_batch(task, seed, shift=0.0, batch_size=16):
    generator = torch.Generator().manual_seed(seed)
    if task == "segmentation":
        images = torch.randn(batch_size, 2, 6, 6, generator=generator)
        labels = (images > 0).sum(dim=1)
        labels[:, 0] = IGNORE_INDEX
        return images + shift, labels
    inputs = 2 * torch.rand(batch_size, 6, generator=generator) - 1
    labels = inputs[:, : 3 if task == "multilabel" else 1]
    return inputs + shift, labels if task == "regression" else (labels > 0).float()


def create_batches(task, shift=0.0, count=4):
    return [create_batch(task, seed + 100 * bool(shift), shift) for seed in range(count)]


def compute_loss(task, outputs, labels):
    if task == "segmentation":
        return F.cross_entropy(outputs, labels, ignore_index=IGNORE_INDEX)
    if task == "regression":
        return F.mse_loss(outputs, labels)
    return F.binary_cross_entropy_with_logits(outputs, labels)
