"""The default improves on source-only training under a synthetic shift of each kind of data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.tasks.training import Problem, compute_macro_f1, create_loader, train


def create_problem(model, source, target, function, measure, step_count=200):
    """`source` and `target` are the model's inputs, followed by the labels."""
    return Problem(
        model,
        create_loader(source, 32),
        create_loader(target[:-1], 32),
        lambda batch: function(model(*batch[:-1]), batch[-1]),
        lambda: measure(model(*target[:-1]).detach(), target[-1]),
        step_count,
        learning_rate=1e-2,
    )


def measure_accuracy(logits, labels):
    return 100 * (logits.argmax(dim=1) == labels).float().mean().item()


def create_mlp(output_count):
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, output_count))


def draw_clusters(shift):
    """Return both domains' samples of 8 clusters. The target's centres have moved."""
    centres, classes = torch.randn(8, 16), torch.arange(512) % 8
    moved_centres = centres + shift * torch.randn(8, 16)
    return [(x[classes] + 0.6 * torch.randn(512, 16), classes) for x in (centres, moved_centres)]


def create_tabular_problem():
    return create_problem(create_mlp(8), *draw_clusters(1.0), F.cross_entropy, measure_accuracy)


def create_attribute_problem(label_count):
    source, target = (
        (inputs, (classes[:, None] >> torch.arange(label_count) & 1).float())
        for inputs, classes in draw_clusters(1.2)
    )
    return create_problem(
        create_mlp(label_count),
        source,
        target,
        F.binary_cross_entropy_with_logits,
        lambda logits, labels: compute_macro_f1(logits > 0, labels > 0),
    )


def create_time_series_problem():
    def draw_waves(gain, offset):
        classes = torch.arange(256) % 3
        phases = 0.3 * (1 + classes[:, None, None]) * torch.arange(32) + 7 * torch.rand(256, 1, 1)
        return gain * (phases.sin() + 0.3 * torch.randn(256, 1, 32)) + offset, classes

    layers = nn.Conv1d(1, 16, 7, 2), nn.BatchNorm1d(16), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))
    domains = draw_waves(1, 0), draw_waves(0.5, 0.2)
    return create_problem(model, *domains, F.cross_entropy, measure_accuracy)


def create_text_problem():
    class BagOfTokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(30, 16), nn.Linear(16, 2)

        def forward(self, input_ids, attention_mask):
            total = (self.embedding(input_ids) * attention_mask[..., None]).sum(dim=1)
            return self.head(total / attention_mask.sum(dim=1, keepdim=True))

    def draw_texts(first_token):
        """Tokens 0 to 9 are shared, and the others belong to one domain. Parity is the class."""
        classes, is_shared = torch.arange(512) % 2, torch.rand(512, 12) < 0.3
        tokens = 2 * torch.randint(5, (512, 12)) + classes[:, None] + first_token * ~is_shared
        return tokens, (torch.arange(12) < torch.randint(6, 13, (512, 1))).long(), classes

    domains = draw_texts(10), draw_texts(20)
    return create_problem(BagOfTokens(), *domains, F.cross_entropy, measure_accuracy)


def create_segmentation_problem():
    def draw_images(gain, offset):
        masks = F.interpolate((torch.rand(128, 1, 4, 4) < 0.15).float(), 12)
        return gain * (masks + 0.3 * torch.randn_like(masks)) + offset, masks[:, 0].long()

    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1)

    def measure_dice(logits, masks):
        return compute_macro_f1(logits.argmax(dim=1).view(-1, 1) == 1, masks.view(-1, 1) == 1)

    domains = draw_images(1, 0), draw_images(0.6, -0.1)
    return create_problem(nn.Sequential(*layers), *domains, F.cross_entropy, measure_dice, 150)


def create_regression_problem():
    def draw_readings(offset):
        labels = 2 * torch.rand(512, 1) - 1
        return labels + 0.1 * torch.randn(512, 16) + offset * (torch.arange(16) < 6), labels

    def measure_negative_rmse(outputs, labels):
        return -100 * F.mse_loss(outputs, labels).sqrt().item()

    domains = draw_readings(0), draw_readings(1)
    return create_problem(create_mlp(1), *domains, F.mse_loss, measure_negative_rmse)


def compare_with_source_only(create, seed):
    results = []
    for regularizers in ([], None):
        torch.manual_seed(seed)
        train(problem := create(), regularizers)
        results.append(problem.measure())
    return results[1] - results[0]


PROBLEMS = {
    "tabular": create_tabular_problem,
    "time_series": create_time_series_problem,
    "text": create_text_problem,
    "binary": lambda: create_attribute_problem(1),
    "multilabel": lambda: create_attribute_problem(3),
    "segmentation": create_segmentation_problem,
    "regression": create_regression_problem,
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_default_gains_on_the_target(name):
    assert sum(compare_with_source_only(PROBLEMS[name], seed) for seed in (0, 1)) / 2 > 2


def test_regression_keeps_a_correct_extrapolation():
    def create_linear_problem():
        inputs = torch.randn(512, 16)
        source, target = ((x, x.mean(dim=1, keepdim=True)) for x in (inputs, inputs + 1))
        return create_problem(
            create_mlp(1), source, target, F.mse_loss, lambda *pair: F.mse_loss(*pair).item()
        )

    assert compare_with_source_only(create_linear_problem, 0) < 1e-3
