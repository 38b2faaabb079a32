"""Task inference, through `attach`."""

import pytest
import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy
from torch import nn

import uda_regularizers as udar

BATCH_SIZE, CLASS_COUNT = 16, 5
LABELS = torch.arange(BATCH_SIZE) % CLASS_COUNT
MULTILABELS = (torch.arange(BATCH_SIZE)[:, None] >> torch.arange(CLASS_COUNT) & 1).float()


class TaskRecorder(udar.CorrelationAlignment):
    """Omits only regression from `tasks`, so inference runs and every result is supported."""

    tasks = ("multiclass", "binary", "multilabel", "segmentation")


def run_step(model, compute_loss, shape=(8,), dtype=None, regularizers=None, **options):
    inputs = torch.randn(BATCH_SIZE, *shape)
    regularizers = [TaskRecorder()] if regularizers is None else regularizers
    optimizer = torch.optim.SGD(model.parameters())
    uda = udar.attach(model, optimizer, target=[inputs], regularizers=regularizers, **options)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = uda(compute_loss(model(inputs)))
    loss.backward()
    return uda


LOSSES = {
    "cross_entropy": ("multiclass", lambda z: F.cross_entropy(z, LABELS)),
    "handwritten": ("multiclass", lambda z: (z.logsumexp(1) - z[range(len(z)), LABELS]).sum()),
    "smoothed": ("multiclass", lambda z: LabelSmoothingCrossEntropy()(z, LABELS)),
    "focal": ("multiclass", lambda z: F.cross_entropy(z, LABELS, reduction="none").pow(3).mean()),
    "z_loss": (
        "multiclass",
        lambda z: F.cross_entropy(z, LABELS) + 1e-4 * z.logsumexp(1).square().mean(),
    ),
    "hinge": ("multiclass", lambda z: F.multi_margin_loss(z, LABELS)),
    "one_hot_bce": ("multiclass", lambda z: BinaryCrossEntropy()(z, LABELS)),
    "multilabel": ("multilabel", lambda z: F.binary_cross_entropy_with_logits(z, MULTILABELS)),
}


@pytest.mark.parametrize("forward", ["auto", "joint"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_task_is_inferred_from_the_gradient(name, dtype, forward):
    expected, compute_loss = LOSSES[name]
    uda = run_step(nn.Linear(8, CLASS_COUNT), compute_loss, dtype=dtype, forward=forward)
    assert uda.task.name == expected


def test_single_logit_is_binary():
    def compute_loss(logits):
        return F.binary_cross_entropy_with_logits(logits, MULTILABELS[:, :1])

    assert run_step(nn.Linear(8, 1), compute_loss).task.name == "binary"


@pytest.mark.parametrize(
    ("layers", "labels", "expected"),
    [
        ([], LABELS[:, None].expand(-1, 4), "segmentation"),
        ([nn.AdaptiveAvgPool1d(1), nn.Flatten()], LABELS, "multiclass"),
        ([nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten()], LABELS, "multiclass"),
    ],
)
def test_convolutional_head_is_dense_unless_pooled(layers, labels, expected):
    model = nn.Sequential(nn.Conv1d(8, CLASS_COUNT, 1), *layers)
    assert run_step(model, lambda z: F.cross_entropy(z, labels), (8, 4)).task.name == expected


def test_log_probability_outputs_are_multiclass_under_finite_differences():
    model = nn.Sequential(nn.Linear(8, CLASS_COUNT), nn.LogSoftmax(dim=1))
    regularizers = [TaskRecorder(), udar.GradientPenalty(method="finite_difference")]
    uda = run_step(model, lambda z: F.nll_loss(z, LABELS), regularizers=regularizers)
    assert uda.task.name == "multiclass"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("output_count", [1, 2, 500])
def test_regression_loss_requires_an_explicit_task(seed, output_count):
    torch.manual_seed(seed)
    targets = 10.0 ** (seed - 2) * torch.rand(BATCH_SIZE, output_count)
    with pytest.raises(ValueError, match="Pass task="):
        run_step(nn.Linear(8, output_count), lambda z: (z - targets).square().mean())


@pytest.mark.parametrize("function", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss])
@pytest.mark.parametrize("output_count", [1, 3])
def test_torch_regression_losses_are_inferred(function, output_count):
    targets = torch.randn(BATCH_SIZE, output_count)
    model, regularizers = nn.Linear(8, output_count), [udar.Recommended()]
    uda = run_step(model, lambda z: function(z, targets), regularizers=regularizers)
    assert uda.task.name == "regression"


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_squared_error_of_class_labels_requires_an_explicit_task(activation):
    with pytest.raises(ValueError, match="Pass task="):
        run_step(nn.Linear(8, 5), lambda z: F.mse_loss(activation(z), MULTILABELS))


def test_task_that_does_not_fit_the_head_is_rejected():
    with pytest.raises(ValueError, match="a head with 2 outputs"):
        run_step(nn.Linear(8, 2), torch.sum, task="binary")


def test_explicit_task_overrides_inference():
    def compute_loss(logits):
        return F.mse_loss(logits, F.one_hot(LABELS).float())

    uda = run_step(
        nn.Linear(8, 5), compute_loss, regularizers=[udar.Recommended()], task="multiclass"
    )
    assert "domain_separation" in uda.metrics


def test_saturated_batch_defers_the_inference():
    uda = run_step(nn.Linear(8, 5), lambda z: F.cross_entropy(z + 30 * F.one_hot(LABELS), LABELS))
    assert uda.task is None
