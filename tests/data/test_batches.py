"""Target batches for models with several inputs, through `attach`."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import uda_regularizers as udar
from tests.harness import TeacherConsistency
from uda_regularizers.data.conversion import convert_dtype

VALUES, MASK, LABELS = torch.arange(20.0).view(5, 4), torch.ones(5, 4), torch.arange(5) % 3
TARGET_VALUES, TARGET_MASK = -VALUES[:3], torch.eye(3, 4)


class MaskedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.calls = nn.Linear(4, 3), []

    def forward(self, values, mask=None, labels=None, scale=None):
        if not torch.is_tensor(values):
            values, mask = values["values"], values["mask"]
        self.calls.append((values, mask, labels, scale))
        return self.head(values.float())


def run_call(batch, *args, model=None, options=None, **kwargs):
    model = model or MaskedModel()
    options = {"regularizers": [udar.CorrelationAlignment()]} | (options or {})
    uda = udar.attach(model, torch.optim.SGD(model.parameters()), target=[batch], **options)
    output = model(*args, **kwargs)
    uda(output.sum()).backward()
    return model, output


TARGET = {"values": TARGET_VALUES, "mask": TARGET_MASK, "labels": "unreadable", "index": 7}


@pytest.mark.parametrize(
    ("batch", "args", "kwargs"),
    [
        ((TARGET_VALUES, TARGET_MASK, "unreadable"), (VALUES, MASK), {}),
        (((TARGET_VALUES, TARGET_MASK), "unreadable"), (VALUES, MASK), {}),
        ((TARGET_VALUES, TARGET_MASK, LABELS[:3]), (VALUES, MASK, LABELS), {}),
        (TARGET, (), {"labels": LABELS, "values": VALUES, "mask": MASK}),
        (TARGET, (VALUES,), {"mask": MASK}),
        (TARGET, (transformers.BatchEncoding({"values": VALUES, "mask": MASK}),), {}),
    ],
    ids=["tuple", "nested", "positional_labels", "keywords", "mixed", "mapping_argument"],
)
def test_target_pass_receives_the_inputs_and_no_labels(batch, args, kwargs):
    values, mask, labels, _ = run_call(batch, *args, **kwargs)[0].calls[1]
    assert torch.equal(values, TARGET_VALUES)
    assert torch.equal(mask, TARGET_MASK)
    assert labels is None


@pytest.mark.parametrize("key", ["pixel_values", "image"])
def test_single_input_is_selected_from_a_mapping_and_constants_are_forwarded(key):
    scale = torch.ones(2)
    model, _ = run_call({"label": LABELS[:3], key: TARGET_VALUES}, VALUES, scale=scale)
    assert torch.equal(model.calls[1][0], TARGET_VALUES)
    assert model.calls[1][3] is scale


@pytest.mark.parametrize(
    ("batch", "args", "kwargs", "message"),
    [
        (TARGET_VALUES, (VALUES, MASK), {}, "model's argument 'mask'"),
        ((TARGET_VALUES, TARGET_MASK), (VALUES,), {"mask": MASK}, "model's argument 'mask'"),
        ((TARGET_VALUES, LABELS[:3]), (VALUES, MASK), {}, "dimensions for argument 'mask'"),
        ((TARGET_VALUES, MASK), (VALUES, MASK), {}, r"sizes \[3, 5\]"),
    ],
)
def test_invalid_target_input_error_names_the_argument(batch, args, kwargs, message):
    with pytest.raises(ValueError, match=message):
        run_call(batch, *args, **kwargs)


def test_required_labels_are_zeros_in_the_target_pass():
    class LabelledModel(MaskedModel):
        def forward(self, x, y):
            return super().forward(x, labels=y)

    model, _ = run_call((TARGET_VALUES, LABELS[:3]), VALUES, LABELS, model=LabelledModel())
    assert model.calls[1][2].tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="an input or the labels"):
        run_call((TARGET_VALUES, TARGET_MASK), VALUES, MASK, model=LabelledModel())


def test_joint_forward_concatenates_every_input():
    model, output = run_call(TARGET, VALUES, mask=MASK, options={"forward": "joint"})
    assert torch.equal(model.calls[0][1], torch.cat([MASK, TARGET_MASK]))
    assert output.shape == (5, 3)
    with pytest.raises(ValueError, match="no target labels"):
        run_call(TARGET, VALUES, labels=LABELS, options={"forward": "joint"})


def test_only_joint_forward_requires_equal_input_and_output_batch_sizes():
    def create_video_model():
        pooling = nn.Unflatten(0, (-1, 4)), nn.AdaptiveAvgPool2d((1, 3)), nn.Flatten()
        return nn.Sequential(nn.Linear(4, 3), *pooling)

    frames = torch.randn(24, 4)
    assert run_call(frames + 1, frames, model=create_video_model())[1].shape == (6, 3)
    with pytest.raises(ValueError, match='forward="separate"'):
        run_call(frames + 1, frames, model=create_video_model(), options={"forward": "joint"})


def test_text_model_supports_internal_loss_and_different_sequence_lengths():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_labels=3)
    model = transformers.BertForSequenceClassification(config)
    source, target = (
        {
            "input_ids": torch.randint(20, shape),
            "attention_mask": torch.ones(shape, dtype=torch.long),
        }
        for shape in ((5, 6), (3, 9))
    )
    regularizers = [udar.Recommended(), TeacherConsistency()]
    uda = udar.attach(
        model, torch.optim.SGD(model.parameters()), target=[target], regularizers=regularizers
    )
    output = model(**source, labels=LABELS)
    assert output.loss == F.cross_entropy(output.logits, LABELS)
    uda(output.loss).backward()
    assert uda.task.name == "multiclass"
    assert uda.metrics["consistency"] > 0


@pytest.mark.parametrize(
    ("value", "dtype", "source_dtype"),
    [
        (256, torch.uint16, torch.uint8),
        (-1, torch.int8, torch.uint8),
        (2**31, torch.int64, torch.int32),
        (2, torch.int64, torch.bool),
        (70_000, torch.float32, torch.float16),
    ],
)
def test_lossy_conversion_error_names_both_dtypes(value, dtype, source_dtype):
    assert convert_dtype(torch.ones(1).to(dtype), source_dtype).item() == 1
    with pytest.raises(ValueError, match=f"{dtype}.*{source_dtype}"):
        run_call(torch.full((3, 4), value).to(dtype), MASK.to(source_dtype))
