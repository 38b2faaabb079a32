import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import uda_regularizers as udar
from tests.harness import (
    RECIPES,
    Run,
    TeacherConsistency,
    create_batch,
    create_network,
    create_target_batches,
    mirror_images,
)
from tests.helpers import measure_error


@pytest.mark.parametrize(
    ("mode", "target_size", "uses_source"),
    [("source", 20, True), ("target", 20, False), ("auto", 20, False), ("auto", 1, True)],
)
def test_statistics_match_explicit_passes(mode, target_size, uses_source):
    regularizer, batches = TeacherConsistency(), []
    regularizer.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    target = create_target_batches()[0][:target_size]
    run = Run([regularizer], batch_norm=mode, target=[target])
    expected_model = copy.deepcopy(run.model)
    run.compute_loss(0)

    expected_model(create_batch(0)[0])
    expected_logits = expected_model.train(not uses_source)(target)
    assert torch.equal(batches[0].target_logits, expected_logits)
    assert torch.equal(run.model[1].running_var, expected_model[1].running_var)
    assert torch.equal(batches[0].augmented_logits, expected_model(mirror_images(target)))
    assert (run.model[1].training, run.model[1].momentum) == (True, 0.1)


class CheckpointedNetwork(nn.Sequential):
    def forward(self, x):
        block = nn.Sequential(*list(self)[1:-1])
        return self[-1](checkpoint(block, self[0](x), use_reentrant=self.is_reentrant))


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize(
    ("recipe", "is_reentrant"),
    [
        ("teacher_and_view", True),
        ("teacher_and_view", False),
        ("all_exact", False),
        ("all_finite_difference", False),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # The teacher's pass.
def test_checkpointing_recomputes_with_source_statistics(recipe, is_reentrant):
    """Compare one step only, as recomputing the source pass updates the running statistics."""
    run = Run(recipe, lambda: CheckpointedNetwork(*create_network()), batch_norm="source")
    run.model.is_reentrant = is_reentrant
    expected = Run(recipe, batch_norm="source").train_steps(1).copy_parameters()
    assert measure_error(run.train_steps(1).copy_parameters(), expected) < 1e-6
    assert run.model[1].training


def test_detach_removes_the_recomputation_hooks():
    run = Run(RECIPES["KLAlignment"](), batch_norm="source").train_steps(1)
    run.uda.detach()
    udar.attach(run.model, run.optimizer)
