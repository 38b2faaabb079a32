"""The regularizers without `attach`, compared with direct implementations of their formulas."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uda_regularizers as udar
from tests import reference
from tests.harness import FIRST_ORDER_CLASSES, REGULARIZER_CLASSES
from tests.helpers import measure_error

FEATURE_COUNT, CLASS_COUNT = 6, 3


def create_representations(source_size=9, target_size=7, **fields):
    def sample_matrices(column_count):
        matrix = torch.randn(source_size + target_size, column_count).double().requires_grad_()
        return matrix.split([source_size, target_size])

    latents = [udar.GaussianLatent().draw(chunk) for chunk in sample_matrices(4)]
    names = [
        f"{domain}_{field}"
        for field in ("features", "logits", "latent")
        for domain in ("source", "target")
    ]
    values = [*sample_matrices(FEATURE_COUNT), *sample_matrices(CLASS_COUNT), *latents]
    return udar.Representations(**dict(zip(names, values, strict=True)) | fields)


def build_regularizer(regularizer_class, weight=0.3):
    regularizer = regularizer_class(weight)
    regularizer.build(
        udar.ModelInfo([nn.Linear(FEATURE_COUNT, CLASS_COUNT).double()], has_latent=True)
    )
    return regularizer.double()


def assert_same_gradients(actual_loss, expected_loss, tensors):
    tensors = list(tensors)
    gradients = [
        torch.autograd.grad(loss, tensors, retain_graph=True)
        for loss in (actual_loss, expected_loss)
    ]
    assert measure_error(*gradients) < 1e-9


@pytest.mark.parametrize("estimator", ["plain", "skewed"])
def test_kl_alignment_matches_reference(estimator):
    batch = create_representations()
    mean, std, sample = map(torch.cat, zip(batch.source_latent, batch.target_latent, strict=True))
    skew = [(2 / 3) ** size if estimator == "skewed" else 0 for size in (9, 7)]
    target_kl, source_kl = reference.mixture_divergences(sample, mean, std, 9, skew)
    regularizer = udar.KLAlignment(0.3, source_weight=0.1, estimator=estimator)
    assert measure_error(regularizer(batch), 0.3 * target_kl + 0.1 * source_kl) < 1e-12
    assert measure_error(regularizer.metrics["kl_target_source"], target_kl) < 1e-12


def test_kl_alignment_without_a_latent_raises():
    with pytest.raises(ValueError, match="task loss to use the sample"):
        udar.KLAlignment(0.1)(create_representations(source_latent=None))


def test_skewed_kl_has_no_gradient_for_a_class_absent_from_the_other_batch():
    mean = torch.tensor([[0.0], [20.0], [0.5], [40.0]], requires_grad=True)
    source, target = (udar.Gaussian(chunk, torch.ones(2, 1), chunk) for chunk in mean.split(2))
    batch = udar.Representations(
        source_latent=source, target_latent=target, source_logits=torch.zeros(2, 3)
    )
    skewed, plain = (
        torch.autograd.grad(udar.KLAlignment(1, estimator=name)(batch), mean)[0].abs().flatten()
        for name in ("skewed", "plain")
    )
    assert skewed[3] < 1e-6 < 0.1 < skewed[2]
    assert plain[3] > 5


def test_kl_gradient_is_finite_when_the_scale_underflows():
    x = torch.cat([torch.randn(8, 2), torch.full((8, 2), -1e4)], dim=1).requires_grad_()
    source, target = (udar.GaussianLatent().draw(chunk) for chunk in x.split(4))
    loss = udar.KLAlignment(0.1)(udar.Representations(source_latent=source, target_latent=target))
    assert torch.autograd.grad(loss, x)[0].isfinite().all()


@pytest.mark.parametrize("include_source", [False, True])
def test_label_information_gradients_match_reference(include_source):
    head, batch = nn.Linear(FEATURE_COUNT, CLASS_COUNT).double(), create_representations()
    regularizer = udar.LabelInformationControl(0.3, head=head, include_source=include_source)
    weight, bias = regularizer.parameters()
    assert torch.equal(weight, head.weight)
    weight.data += torch.randn_like(weight)
    domains = [batch.target_features, batch.source_features][: 1 + include_source]
    expected = sum(
        F.cross_entropy(F.linear(x.detach(), weight, bias), head(x).argmax(1)) for x in domains
    )
    expected += 0.3 * ((head.weight - weight.detach()) ** 2).sum()
    expected += 0.3 * ((head.bias - bias.detach()) ** 2).sum()
    loss = regularizer(batch)
    assert_same_gradients(loss, expected, [weight, bias, *head.parameters()])
    assert torch.autograd.grad(loss, domains, allow_unused=True)[0] is None


def test_discriminator_and_ramped_encoder_gradients_match_reference():
    domains = torch.tensor([0] * 2 + [1] * 6 + [2])
    batch = create_representations(domains=domains, step=10, total_steps=100)
    regularizer = udar.InformationDiscriminator(
        0.3, num_sources=3, num_features=FEATURE_COUNT
    ).double()
    features = [batch.source_features, batch.target_features]
    outputs = regularizer.network(torch.cat(features))
    labels = F.one_hot(torch.cat([domains, torch.full((7,), 3)]))
    loss, ramp = regularizer(batch), 2 / (1 + math.exp(-1)) - 1
    assert_same_gradients(loss, (outputs - labels).square().mean(), regularizer.parameters())
    encoder_loss = 0.3 * ramp * (outputs - (1 - labels)).square().mean()
    gradients = [torch.autograd.grad(value, features) for value in (loss, encoder_loss)]
    assert measure_error(*gradients) < 1e-6


def test_spectral_penalty_sums_over_domains_and_decays():
    domains = torch.arange(9) % 2
    batch = create_representations(domains=domains, step=10, total_steps=100)
    source_chunks = [batch.source_features[domains == 0], batch.source_features[domains == 1]]
    total = sum(
        reference.spectral_penalty(chunk, 2) for chunk in (*source_chunks, batch.target_features)
    )
    decay = 2 - 2 / (1 + math.exp(-1))
    assert measure_error(udar.SpectralPenalty(0.3, top_k=2)(batch), 0.3 * decay * total) < 1e-6
    actual = udar.SpectralPenalty(0.3, top_k=2, decay=False)(batch)
    expected = 0.3 * total
    assert measure_error(actual, expected) < 1e-10


def test_dann_reverses_the_gradient():
    batch, regularizer = create_representations(), build_regularizer(udar.DomainAdversarial)
    features = [batch.source_features, batch.target_features]
    source, target = (regularizer.network(chunk).sigmoid() for chunk in features)
    cross_entropy, loss = -((1 - source).log().mean() + target.log().mean()) / 2, regularizer(batch)
    assert_same_gradients(loss, cross_entropy, regularizer.parameters())
    assert_same_gradients(loss, -0.3 * cross_entropy, features)


def test_wasserstein_critic_has_the_input_gradient_penalty():
    batch, regularizer = create_representations(), build_regularizer(udar.WassersteinAlignment)
    source, target, critic = batch.source_features, batch.target_features, regularizer.network
    coefficients = (torch.arange(7).double()[:, None] + 0.5) / 7
    interpolates = (
        ((1 - coefficients) * source[:7] + coefficients * target).detach().requires_grad_()
    )
    (input_gradients,) = torch.autograd.grad(
        critic(interpolates).sum(), interpolates, create_graph=True
    )
    distance, loss = critic(source).mean() - critic(target).mean(), regularizer(batch)
    penalty = (input_gradients.norm(dim=1) - 1).square().mean()
    assert_same_gradients(loss, penalty - distance / 10, regularizer.parameters())
    assert_same_gradients(loss, 0.3 * distance, [source, target])


def test_neighbourhood_agreement_matches_per_sample_reference():
    regularizer = udar.NeighbourhoodAgreement(
        1, neighbours=3, num_features=40, num_classes=CLASS_COUNT
    )
    first_batch, second_batch = (
        create_representations(
            source_features=torch.randn(9, 40), target_features=torch.randn(7, 40)
        )
        for _ in range(2)
    )
    initial_loss = regularizer(first_batch)
    assert initial_loss == 0
    assert initial_loss.requires_grad

    first_features, second_features = (
        torch.cat([batch.source_features, batch.target_features])
        for batch in (first_batch, second_batch)
    )
    first_logits = torch.cat([first_batch.source_logits, first_batch.target_logits])
    votes = (2 * first_logits).softmax(dim=1).detach()
    votes[9:] /= CLASS_COUNT * votes[9:].mean(dim=0) + 0.01
    centre, expected = 0.95 * first_features.mean(0) + 0.05 * second_features.mean(0), 0
    for features, logits in zip(
        second_batch.target_features, second_batch.target_logits, strict=True
    ):
        similarity = F.cosine_similarity(first_features - first_features.mean(0), features - centre)
        totals = votes[similarity.topk(3).indices].sum(dim=0)
        expected -= totals.max() / totals.sum() * logits.log_softmax(0)[totals.argmax()] / 7
    assert measure_error(regularizer(second_batch), expected) < 1e-5


def test_duplicate_sample_is_stored_once_and_excluded_from_its_neighbours():
    regularizer = udar.NeighbourhoodAgreement(1, neighbours=1, num_features=8, num_classes=8)
    source, target = (10 * torch.eye(8)).split(4)
    batch = udar.Representations(
        source_features=source, target_features=target, source_logits=source, target_logits=target
    )
    losses = [regularizer(batch) for _ in range(5)]
    assert regularizer.memory.present.sum() == 8
    assert losses[-1] > 9


@pytest.mark.parametrize("regularizer_class", FIRST_ORDER_CLASSES)
def test_functional_call_matches_direct_call(regularizer_class):
    regularizer, batch = build_regularizer(regularizer_class), create_representations()
    replica = copy.deepcopy(regularizer)
    state = dict(replica.named_parameters()) | dict(replica.named_buffers())
    expected = copy.deepcopy(regularizer)(batch)
    assert torch.func.functional_call(regularizer, state, (batch,)) == expected


@pytest.mark.parametrize("regularizer_class", FIRST_ORDER_CLASSES)
def test_loss_is_finite_for_batch_size_one(regularizer_class):
    assert build_regularizer(regularizer_class)(create_representations(1, 1)).isfinite()


@pytest.mark.parametrize("regularizer_class", FIRST_ORDER_CLASSES)
def test_missing_field_raises_unless_weight_is_zero(regularizer_class):
    with pytest.raises(ValueError, match=r"Expected Representations\.\w+"):
        build_regularizer(regularizer_class)(udar.Representations())
    assert build_regularizer(regularizer_class, 0)(udar.Representations()) == 0


@pytest.mark.parametrize("regularizer_class", REGULARIZER_CLASSES)
@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "0.1", None])
def test_invalid_weight_raises(regularizer_class, weight):
    with pytest.raises((TypeError, ValueError), match=r"Expected weight .* got"):
        regularizer_class(weight)


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        (None, "domains="),
        (torch.arange(9) % 3, "from 0 to 1, got 0 to 2"),
        (-torch.ones(9, dtype=torch.long), "got -1"),
        (torch.zeros(9), "integer tensor"),
        (torch.zeros(4, dtype=torch.long), r"shape \(9,\)"),
    ],
)
def test_invalid_domains_raise(domains, message):
    regularizer = udar.InformationDiscriminator(0.1, num_sources=2, num_features=FEATURE_COUNT)
    with pytest.raises((TypeError, ValueError), match=message):
        regularizer(create_representations(domains=domains))


@pytest.mark.parametrize(
    "regularizer_class",
    [udar.InformationDiscriminator, udar.LabelInformationControl, udar.NeighbourhoodAgreement],
)
def test_missing_model_sizes_raise(regularizer_class):
    with pytest.raises(ValueError, match="Without attach, write"):
        regularizer_class(0.1)(create_representations())
