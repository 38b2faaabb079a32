"""Studies, networks and the discriminator comparison."""

import pytest
import torch

from examples.pipeline.data.tasks import load_task
from examples.pipeline.execution.trainer import Trainer
from examples.pipeline.experiments import discriminators
from examples.pipeline.experiments.networks import MomentGroupNorm
from examples.pipeline.experiments.studies import STUDIES
from examples.pipeline.settings import PRESETS
from tests.helpers import measure_error

from .helpers import CPU, make_short_settings


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("study", STUDIES)
def test_settings_round_trip_through_preset_and_overrides(study, preset):
    assert all(case.derive_trial(0) == case for case in STUDIES[study](preset, [0]))


@pytest.mark.parametrize(
    ("method", "overrides"),
    [("kl-gp", {}), ("kl-cl", {"network": "svhn", "probability_floor": 0.01}), ("mian-gamma", {})],
)
def test_paper_networks_update_weights_and_evaluate(data_root, method, overrides):
    settings = make_short_settings(method, "paper", rows=2, latent=16, **overrides)
    trainer = Trainer(settings, load_task(settings, data_root), CPU)
    initial_weight = trainer.model[0].weight.clone()
    trainer.run_step()
    assert 0 < measure_error(trainer.model[0].weight, initial_weight) < 1
    assert 0 <= trainer.evaluate_model()["accuracy"] <= 100


@pytest.mark.parametrize("image_size", [5, 160], ids=["one block", "two blocks"])
def test_pooled_group_norm_matches_group_norm_then_mean(image_size):
    norm, x = (
        MomentGroupNorm(16, pooled=True).double(),
        torch.randn(3, 16, image_size, image_size).double(),
    )
    torch.nn.init.normal_(norm.weight)
    assert measure_error(norm(x), torch.nn.GroupNorm.forward(norm, x).mean(dim=(2, 3))) < 1e-10


def test_two_discriminators_have_twice_the_parameters(real_digits):
    (row,) = discriminators.compare_discriminators(real_digits, [2], [0], steps=2)
    assert row["parameters"] == "2.00"
    assert float(row["variance"]) > 0


def test_separate_and_single_discriminators_match_for_one_source():
    features, values = torch.randn(12, 5), []
    for separate in (False, True):
        torch.manual_seed(0)
        values.append(discriminators.DiscriminatorGroup(1, separate, 5, [4])(features))
    assert values[0] == values[1]
    assert len(discriminators.DiscriminatorGroup(3, True, 5, [4]).discriminators) == 3
