import math

import pytest
import torch
from torch import nn

import uda_regularizers as udar
from tests.harness import Run, create_batch, create_target_batches
from uda_regularizers.diagnostics.plots import plot_embedding, plot_history


def create_identity_model(feature_count=2):
    """Return a classifier whose features and logits equal its input."""
    model = nn.Linear(feature_count, feature_count, bias=False)
    nn.init.eye_(model.weight)
    return model


def sample_gaussian_batches(distance, sample_count=2048):
    return (torch.randn(sample_count, 2) + torch.tensor([distance, 0])).split(500)


def test_divergences_are_near_zero_for_equal_domains():
    diagnosis = udar.diagnose(
        create_identity_model(), sample_gaussian_batches(0), sample_gaussian_batches(0)
    )
    assert max(diagnosis.jeffreys, diagnosis.domain_information) < 0.03
    assert diagnosis.h_divergence < 0.15


@pytest.mark.parametrize("distance", [1.0, 2.0])
def test_gaussian_divergences_match_closed_forms(distance):
    diagnosis = udar.diagnose(
        create_identity_model(), sample_gaussian_batches(0), sample_gaussian_batches(distance)
    )
    bayes_error = math.erfc(distance / 2 / math.sqrt(2)) / 2
    log_ratio = distance * torch.randn(10**6) + distance**2 / 2
    information = math.log(2) + nn.functional.logsigmoid(log_ratio).mean().item()
    assert diagnosis.kl_target_source == pytest.approx(distance**2 / 2, rel=0.25)
    assert diagnosis.kl_source_target == pytest.approx(distance**2 / 2, rel=0.25)
    assert diagnosis.h_divergence == pytest.approx(2 - 4 * bayes_error, abs=0.2)
    assert diagnosis.domain_information == pytest.approx(information, abs=0.05)
    assert 1 - 2 * bayes_error <= min(diagnosis.kl_gap_indicator, diagnosis.variation_gap_indicator)


def sample_clusters(labels):
    return 8 * torch.eye(3)[labels] + torch.randn(len(labels), 3)


def test_sorted_loader_is_sampled_uniformly_without_target_labels():
    labels = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([3000, 2000, 1000]))
    source = list(zip(sample_clusters(labels).split(100), labels.split(100), strict=True))
    diagnosis = udar.diagnose(
        create_identity_model(3), source, [(x, None) for x, _ in source], max_rows=1000
    )
    assert torch.allclose(diagnosis.target_balance, torch.tensor([3, 2, 1]) / 6, atol=0.05)
    assert diagnosis.source_accuracy > 0.99
    assert diagnosis.target.labels is None


def test_score_decreases_with_logit_divergence():
    logits = 6 * torch.eye(3)[torch.arange(600) % 3] + torch.randn(600, 3)
    unscaled, scaled = (
        udar.diagnose(create_identity_model(3), [logits[:300]], [scale * logits[300:]])
        for scale in (1, 4)
    )
    assert (unscaled.neighbour_agreement, unscaled.evenness) == (
        scaled.neighbour_agreement,
        scaled.evenness,
    )
    assert unscaled.score > scaled.score + 0.05


def test_score_is_higher_for_separated_than_overlapping_or_collapsed_classes():
    labels = torch.arange(600) % 3
    targets = sample_clusters(labels), torch.randn(600, 3), sample_clusters(labels * 0)
    source = [(sample_clusters(labels), labels)]
    separated_score, *other_scores = (
        udar.diagnose(create_identity_model(3), source, [target]).score for target in targets
    )
    assert separated_score > max(other_scores)


def test_score_prefers_a_correct_model_to_one_that_splits_the_targets_only_class():
    labels = torch.arange(600) % 3
    source = torch.cat([sample_clusters(labels), torch.zeros(600, 3)], dim=1)
    target = torch.cat([sample_clusters(labels * 0), torch.randn(600, 3)], dim=1)
    diagnoses = []
    for nuisance_weight in (0, 12):
        model = nn.Linear(6, 3, bias=False)
        model.weight.data = torch.cat([torch.eye(3), nuisance_weight * torch.eye(3)], dim=1)
        diagnoses.append(udar.diagnose(model, [(source, labels)], [target]))
    correct, damaged = diagnoses
    assert damaged.evenness > correct.evenness + 0.5
    assert correct.score > damaged.score


def test_diagnose_does_not_affect_training():
    run = Run("Recommended").train_steps(2)
    loader = torch.utils.data.DataLoader(create_batch(0)[0], 8, shuffle=True)
    udar.diagnose(run.model, loader, create_target_batches())
    actual = run.train_steps(2, 2).copy_state_tensors()
    expected = Run("Recommended").train_steps(4).copy_state_tensors()
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize(
    ("target", "message"),
    [([], "at least 4 target samples"), ([torch.full((9, 2), torch.nan)], "NaN or infinity")],
)
def test_empty_or_non_finite_target_raises(target, message):
    with pytest.raises(ValueError, match=message):
        udar.diagnose(create_identity_model(), sample_gaussian_batches(0), target)


def test_gradient_variance_matches_known_noise_variance():
    model, step_count, learning_rate = nn.Linear(50, 4, bias=False), 400, 0.1
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    variance = udar.GradientVariance(model, optimizer)
    for _ in range(step_count + 1):
        model.weight.grad = 5 + 2 * torch.randn(4, 50)
        optimizer.step()
    assert variance.total.item() == pytest.approx(
        step_count * learning_rate**2 * 200 * 2**2, rel=0.03
    )


def test_plots_show_the_measured_values():
    history = {
        step: udar.diagnose(
            create_identity_model(),
            sample_gaussian_batches(0, 60),
            sample_gaussian_batches(step, 40),
        )
        for step in (1, 3)
    }
    lines = plot_history(history, {1: 0.0, 3: 0.5}).axes[0].lines
    assert list(lines[0].get_ydata()) == [
        diagnosis.kl_target_source for diagnosis in history.values()
    ]
    collections = plot_embedding(history[3]).axes[0].collections
    assert [len(collection.get_offsets()) for collection in collections] == [60, 40]
