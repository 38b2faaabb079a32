"""`attach` changes training only through the regularizers' loss terms."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

import uda_regularizers as udar
from tests.harness import (
    FIRST_ORDER_CLASSES,
    RecipeAfterWarmUp,
    Run,
    TeacherConsistency,
    create_batch,
    create_network,
    create_target_batches,
)
from tests.helpers import get_gradients, measure_error
from uda_regularizers.data.augmentation import perturb_batch

create_model = functools.partial(create_network, dropout=0.3)


def test_default_preserves_training_outputs_and_task_gradients():
    results = []
    for regularizers in (None, []):
        run = Run(regularizers, create_model)
        output = run.model(create_batch(0)[0])
        run.compute_task_loss(1).backward()
        results.append([output, *get_gradients(run.model)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "regularizer_class",
    [
        *(cls for cls in FIRST_ORDER_CLASSES if cls is not udar.KLAlignment),
        TeacherConsistency,
        RecipeAfterWarmUp,
    ],
)
def test_negligible_weight_equals_source_only_training(regularizer_class):
    """The comparison covers the running statistics, dropout masks and final random state."""
    results = []
    for regularizers in ([regularizer_class(1e-12)], []):
        target = DataLoader(torch.cat(create_target_batches()), 20, shuffle=True)
        run = Run(regularizers, create_model, target=target, augment=perturb_batch).train_steps(8)
        results.append([*run.model.state_dict().values(), torch.rand(100)])
    assert measure_error(*results) < 1e-6
