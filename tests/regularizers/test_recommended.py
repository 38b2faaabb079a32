import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import uda_regularizers as udar
from tests.harness import RecipeAfterWarmUp, Run, create_batch
from tests.helpers import measure_error
from uda_regularizers.regularizers.recipe.label_shift import estimate_label_shift
from uda_regularizers.regularizers.self_training.memory import FeatureMemory

CLASS_COUNT, FEATURE_COUNT, STEP_COUNT = 6, 24, 300
CENTRES = 1.2 * torch.randn(CLASS_COUNT, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
UNIFORM = [1.0] * CLASS_COUNT


def draw_samples(sample_count, prior=UNIFORM, shift=0.0):
    labels = torch.multinomial(torch.tensor(prior), sample_count, True)
    offset = shift * (CENTRES[0] - CENTRES[1] + 1)
    return CENTRES[labels] + offset + torch.randn(sample_count, FEATURE_COUNT), labels


def train_model(
    regularizers, shift, target_prior=UNIFORM, source_prior=UNIFORM, outlier=1, **options
):
    """Return the adapter and the target accuracy."""
    torch.manual_seed(0)
    layers = nn.Linear(FEATURE_COUNT, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, CLASS_COUNT)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    inputs, labels = draw_samples(2048, target_prior, shift)
    inputs[::200] *= outlier
    uda = udar.attach(
        model, optimizer, target=inputs.split(32), regularizers=regularizers, **options
    )
    for _ in range(STEP_COUNT):
        source_inputs, source_labels = draw_samples(32, source_prior)
        loss = uda(F.cross_entropy(model(source_inputs), source_labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return uda, (model.eval()(inputs).argmax(dim=1) == labels).float().mean()


@pytest.mark.parametrize("options", [{}, {"total_steps": STEP_COUNT}, {"augment": None}], ids=str)
def test_covariate_shift_adapts_the_whole_model_and_gains(options):
    uda, accuracy = train_model(None, 0.8, **options)
    assert uda.metrics["class_aware_strength"] == 1
    assert accuracy > train_model([], 0.8)[1] + 0.1
    assert "the whole model adapts" in uda.regularizers[0].describe()


@pytest.mark.parametrize(
    ("shift", "target_prior", "source_prior", "expected_mode"),
    [
        (0.0, [10.0, 5, 3, 2, 1, 1], UNIFORM, "head_only"),
        (0.4, [0.0, 0, 1, 1, 0, 0], UNIFORM, "head_only"),
        (0.4, [95.0, 1, 1, 1, 1, 1], [95.0, 1, 1, 1, 1, 1], "source_only"),
    ],
    ids=["imbalanced", "partial", "rare"],
)
def test_label_shift_and_rare_classes_lose_under_two_points(
    shift, target_prior, source_prior, expected_mode
):
    uda, accuracy = train_model(None, shift, target_prior, source_prior, total_steps=STEP_COUNT)
    assert uda.regularizers[0].warm_up.mode == expected_mode
    assert accuracy > train_model([], shift, target_prior, source_prior)[1] - 0.02


def test_outliers_in_the_target_stay_out_of_the_running_statistics():
    uda, accuracy = train_model(None, 0.8, outlier=1e4, total_steps=STEP_COUNT)
    assert uda.regularizers[0].warm_up.mode == "source_only"
    assert accuracy == train_model([], 0.8, outlier=1e4)[1]


def test_state_stays_under_50_megabytes_at_10000_classes():
    model = nn.Linear(512, 10_000)
    state = udar.attach(model, torch.optim.SGD(model.parameters())).state_dict()
    assert sum(value.nbytes for value in state.values() if torch.is_tensor(value)) < 50e6


def test_sparse_memory_matches_a_dense_one(monkeypatch):
    memories = [FeatureMemory(24, 8, 300)]
    monkeypatch.setattr(
        "uda_regularizers.regularizers.self_training.memory._MAX_DENSE_CLASS_COUNT", 300
    )
    memories.append(FeatureMemory(24, 8, 300))
    for _ in range(4):
        inputs = torch.randn(20, 8), (12 * torch.randn(20, 300)).softmax(dim=1)
        actual, expected = (memory.query_and_update(*inputs, 10, 3) for memory in memories)
    assert memories[0].predictions.shape[2] < memories[1].predictions.shape[2]
    assert (actual.separation - expected.separation).abs() < 0.2
    for name in ("predictions", "source_mass", "target_mass"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))
    recent = [(2 * memory.get_recent_samples(1)[1]).exp() for memory in memories]
    torch.testing.assert_close(*recent)


@pytest.mark.parametrize("seed", range(3))
def test_label_shift_estimate_recovers_the_prior_of_separated_classes(seed):
    torch.manual_seed(seed)
    prior = F.normalize(torch.rand(CLASS_COUNT).pow(3) + 0.05, p=1, dim=0)
    (source, _), (target, labels) = draw_samples(1000), draw_samples(1000, prior.tolist())
    logits = [-torch.cdist(inputs, CENTRES).square() / 2 for inputs in (source, target)]
    estimate = estimate_label_shift(*logits, target)
    assert torch.allclose(estimate.target_prior, labels.bincount() / 1000, atol=0.01)
    assert (
        estimate.centring_gain
        < 0
        < estimate_label_shift(logits[0], logits[0] + 9 * prior.log(), source).centring_gain
    )
    assert estimate.coherence < 0.9 < estimate_label_shift(logits[0], logits[0], source).coherence


def test_label_shift_estimate_keeps_a_class_of_three_samples():
    labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.tensor([12, 12, 12, 12, 12, 3]))
    target = CENTRES[labels] + 0.3 * torch.randn(len(labels), FEATURE_COUNT)
    logits = -torch.cdist(target, CENTRES).square() / 2
    estimate = estimate_label_shift(logits, logits, target)
    assert torch.allclose(estimate.target_prior, labels.bincount() / len(labels))


def test_warm_up_is_source_only_training():
    run = Run(None, total_steps=100).train_steps(15)
    assert run.uda.regularizers[0].is_warming_up
    expected = Run([]).train_steps(15).model.state_dict()
    assert measure_error(run.model.state_dict().values(), expected.values()) == 0


@pytest.mark.parametrize(
    ("mode", "trains_encoder"), [("full", True), ("reweighted", True), ("head_only", False)]
)
def test_only_the_whole_model_modes_train_the_encoder(mode, trains_encoder):
    run = Run([RecipeAfterWarmUp(mode=mode)]).train_steps(2)
    run.optimizer.zero_grad()
    run.uda(0 * run.compute_task_loss(2)).backward()
    assert run.model[-1].weight.grad.any()
    assert run.model[0].weight.grad.any() == trains_encoder


def test_tracing_the_warm_up_raises():
    run = Run(None, total_steps=100).train_steps(1)
    images, labels = create_batch(1)
    run.uda.feed(images + 1)
    with pytest.raises(RuntimeError, match="is_warming_up"):
        make_fx(lambda: run.uda(F.cross_entropy(run.model(images), labels)))()


def test_view_consistency_matches_a_loop_over_samples():
    regularizer = udar.ViewConsistency(1, neighbours=3, num_features=40, num_classes=3)
    fields = {"features": 40, "logits": 3}
    first, second = (
        udar.Representations(
            **{
                f"{domain}_{name}": torch.randn(9, size)
                for domain in ("source", "target", "augmented")
                for name, size in fields.items()
            }
        )
        for _ in range(2)
    )
    regularizer(first)
    neighbours, predictions = copy.deepcopy(regularizer).query_memory(second)
    source, target = (
        (2 * logits).softmax(dim=1) for logits in (first.source_logits, first.target_logits)
    )
    balance = (source.mean(dim=0) + 0.01 / 3) / (target.mean(dim=0) + 0.01 / 3)
    confidence = predictions.amax(dim=1) + neighbours.predictions.amax(dim=2).mean(dim=1)
    ranks = neighbours.source_similarity.argsort().argsort() + confidence.argsort().argsort()
    expected = 0
    for index, logits in enumerate(second.augmented_logits):
        voters = F.normalize(neighbours.predictions[index] ** 2.5, p=1)
        is_target = neighbours.is_target[index]
        votes = (voters[is_target] * balance).sum(dim=0) + voters[~is_target].sum(dim=0)
        # 3 stored samples per class are a quarter of the reliable count.
        votes += 3 * 0.75 * F.normalize(predictions[index] ** 2.5, p=1, dim=0)
        mass = min(0.3 + 1.4 * (ranks[index].item() + 1) / 18, 1)
        label = mass * votes**2 / (votes**2).sum() + (1 - mass) * (0.3 * logits).softmax(dim=0)
        expected -= label @ logits.log_softmax(dim=0) / 9
    assert measure_error(regularizer(second), expected) < 1e-5


@pytest.mark.parametrize(
    ("norm", "forward", "expected"),
    [
        (nn.LayerNorm, "joint", False),
        (nn.BatchNorm1d, "auto", False),
        (nn.SyncBatchNorm, "joint", True),
    ],
)
def test_spread_is_matched_only_under_shared_batch_statistics(norm, forward, expected):
    model = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, CLASS_COUNT))
    uda = udar.attach(model, torch.optim.Adam(model.parameters()), forward=forward)
    assert uda.regularizers[0].spread.is_active == expected


def test_noise_loss_has_the_expected_gradient_of_cross_entropy_on_a_sample():
    recipe, head = udar.Recommended(), nn.Linear(4, CLASS_COUNT)
    recipe.build(udar.ModelInfo([head], has_latent=False))
    features, labels = torch.randn(3, 4).repeat(100_000, 1), torch.arange(3).repeat(100_000)
    logits = 3 * head(features)
    batch = udar.Representations(
        source_features=features,
        target_features=features[:1],
        source_logits=logits,
        target_logits=logits[:1],
    )
    actual = F.cross_entropy(logits, labels) + recipe._draw_latents(batch)[1]
    expected = F.cross_entropy(recipe.alignment.draw_latent(0, features, logits).sample, labels)
    for module in (head, recipe):
        parameters = list(module.parameters())
        pair = [
            torch.autograd.grad(loss, parameters, retain_graph=True) for loss in (actual, expected)
        ]
        assert measure_error(*pair) < (0.005 if module is head else 0.05)
