import copy
import functools
import gzip
import io
from pathlib import Path

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import uda_regularizers as udar
from tests.harness import Run, create_batch, create_network, parametrize_recipes
from tests.helpers import measure_error
from uda_regularizers.data.augmentation import perturb_batch


def create_resumable_run(recipe):
    images = create_batch(9, batch_size=50)[0] + 1
    target = StatefulDataLoader(images, 20, shuffle=True)
    return Run(
        recipe,
        functools.partial(create_network, dropout=0.2),
        torch.optim.Adam,
        target=target,
        augment=perturb_batch,
    )


@parametrize_recipes
@pytest.mark.parametrize("checkpoint_step", [2, 3], ids=["mid_epoch", "end_of_epoch"])
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(recipe, checkpoint_step):
    run, buffer = create_resumable_run(recipe).train_steps(checkpoint_step), io.BytesIO()
    states = [component.state_dict() for component in (run.model, run.optimizer, run.uda)]
    torch.save([states, torch.get_rng_state()], buffer)
    run.train_steps(5, checkpoint_step)

    resumed = create_resumable_run(recipe)
    buffer.seek(0)
    states, random_state = torch.load(buffer, weights_only=True)
    torch.set_rng_state(random_state)
    for component, state in zip(
        (resumed.model, resumed.optimizer, resumed.uda), states, strict=True
    ):
        component.load_state_dict(state)
    actual = resumed.train_steps(5, checkpoint_step).copy_state_tensors()
    expected = run.copy_state_tensors()
    assert all(map(torch.equal, actual, expected))


def test_resume_preserves_the_penalty_interval_phase():
    run, resumed = (Run([udar.GradientPenalty(0.1, every=3)]) for _ in range(2))
    resumed.uda.load_state_dict(run.train_steps(2).uda.state_dict())
    assert not resumed.train_steps(1).uda.metrics
    assert resumed.train_steps(1).uda.metrics


def test_optimizer_checkpoint_without_regularizer_parameters_loads():
    source_only_run = Run([], optimizer_factory=torch.optim.Adam).train_steps(2)
    run = Run("first_order", optimizer_factory=torch.optim.Adam)
    run.optimizer.load_state_dict(source_only_run.optimizer.state_dict())
    run.train_steps(1)
    assert run.optimizer.state[run.model[0].weight]["step"] == 3
    assert run.optimizer.state[next(run.uda.parameters())]["step"] == 1


def create_small_regularizers():
    return [udar.KLAlignment(0.1), udar.InformationDiscriminator(0.1, hidden_sizes=[4])]


@pytest.mark.parametrize(
    ("create_state", "message"),
    [
        (lambda: Run("SpectralPenalty").uda.state_dict(), r"got one of \['SpectralPenalty'\]"),
        (
            lambda: Run(create_small_regularizers()).train_steps(1).uda.state_dict(),
            r"layers.0.weight has shape \(4, 6\)",
        ),
        (lambda: create_network().state_dict(), r"from uda.state_dict\(\)"),
        (lambda: {"_extra_state": {"format_version": 99}}, "got version 99"),
    ],
)
def test_incompatible_state_raises_and_loads_nothing(create_state, message):
    run = Run([udar.KLAlignment(0.1), udar.InformationDiscriminator(0.1)])
    initial_tensors = copy.deepcopy(run.copy_state_tensors())
    with pytest.raises(ValueError, match=message):
        run.uda.load_state_dict(create_state())
    assert all(map(torch.equal, initial_tensors, run.copy_state_tensors()))


def create_regularizers_by_name(names):
    options = {"hidden_sizes": [2]}
    return [
        cls(0.1, **(options if "hidden_sizes" in cls.__init__.__annotations__ else {}))
        for cls in (getattr(udar, name) for name in names)
    ]


def load_fixture(name):
    content = gzip.decompress(Path(__file__).with_name(name).read_bytes())
    return torch.load(io.BytesIO(content), weights_only=True)


def test_version_1_state_restores_every_tensor():
    """Release 0.1.0 wrote the file after two steps. It is never regenerated."""
    state = load_fixture("state_version_1.pt.gz")
    run = Run(create_regularizers_by_name(state["_extra_state"]["regularizers"]))
    run.uda.load_state_dict(state)
    loaded = run.uda.state_dict()
    assert all(
        torch.equal(loaded[key], value) for key, value in state.items() if torch.is_tensor(value)
    )
    assert run.train_steps(1).uda.step == 3


def test_version_1_checkpoint_restores_the_optimizer_state():
    """Release 0.2.0 wrote the file after three steps. It is never regenerated."""
    checkpoint = load_fixture("checkpoint_version_1.pt.gz")
    regularizers = [
        udar.Recommended(),
        udar.KLAlignment(0.1),
        udar.InformationDiscriminator(0.5, hidden_sizes=[2]),
        udar.LabelInformationControl(0.1),
        udar.GradientPenalty(0.1, every=2),
    ]
    run = Run(regularizers, optimizer_factory=torch.optim.Adam)
    run.model.load_state_dict(checkpoint["model"])
    run.optimizer.load_state_dict(checkpoint["optimizer"])
    run.uda.load_state_dict(checkpoint["adapter"])
    parameters = [*run.model.parameters(), *run.uda.parameters()]
    for index, state in checkpoint["optimizer"]["state"].items():
        assert torch.equal(run.optimizer.state[parameters[index]]["exp_avg"], state["exp_avg"])
    assert "gradient_penalty" not in run.train_steps(1).uda.metrics
    assert run.uda.step == 4
    assert checkpoint["adapter"]["_extra_state"]["format_version"] == 1


@parametrize_recipes
def test_reset_discards_a_learning_rate_search(recipe):
    run = Run(recipe, optimizer_factory=torch.optim.Adam)
    initial_states = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()])
    random_state = torch.get_rng_state()
    run.optimizer.param_groups[0]["lr"] = 100.0
    run.train_steps(4)
    run.model.load_state_dict(initial_states[0])
    run.optimizer.load_state_dict(initial_states[1])
    run.uda.reset()
    torch.set_rng_state(random_state)
    actual = run.train_steps(3).copy_state_tensors()
    expected = Run(recipe, optimizer_factory=torch.optim.Adam).train_steps(3).copy_state_tensors()
    assert measure_error(actual, expected) == 0


def test_version_2_checkpoint_keeps_the_likely_classes_and_finishes_its_warm_up():
    """Commit 89e8bef wrote the file after the first label-shift test. It is never regenerated."""
    checkpoint = load_fixture("checkpoint_version_2.pt.gz")
    model = torch.nn.Linear(2, 300)
    optimizer = torch.optim.Adam(model.parameters())
    uda = udar.attach(model, optimizer, target=[torch.randn(6, 2)], total_steps=10)
    for name, owner in {"model": model, "optimizer": optimizer, "adapter": uda}.items():
        owner.load_state_dict(checkpoint[name])
    prefix, recipe = "regularizers.0.", copy.deepcopy(uda.regularizers[0])
    entries = checkpoint["adapter"].items()
    recipe.load_state_dict(
        {key.removeprefix(prefix): value for key, value in entries if prefix in key}
    )
    assert all(map(torch.equal, recipe.buffers(), uda.regularizers[0].buffers()))
    stored, memory = checkpoint["adapter"], uda.regularizers[0].agreement.memory
    predictions = stored.pop("regularizers.0.agreement.memory.predictions")
    assert torch.equal(memory.predictions, predictions.sort(descending=True).values[..., :32])
    assert torch.equal(memory.predictions, predictions.gather(2, memory.classes.long()))
    loaded = uda.state_dict()
    assert all(torch.equal(loaded[key], stored[key]) for key in stored if "_extra" not in key)
    for _ in range(3):
        uda(torch.nn.functional.cross_entropy(model(torch.randn(6, 2)), torch.arange(6))).backward()
        optimizer.step()
    assert uda.step == 6
    assert not uda.regularizers[0].is_warming_up
