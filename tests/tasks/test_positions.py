"""Models with an output for each pixel or token: heads, ignored labels and padding."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models import segmentation

import uda_regularizers as udar
from uda_regularizers.data.augmentation import perturb_batch
from uda_regularizers.models.activations import Activations

TEXT_SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


class Recorder(udar.Regularizer):
    needs_augmented_view = True

    def set_task(self, task):
        self.task = task

    def compute(self, batch):
        self.batch = batch
        return batch.augmented_logits.square().mean(), {}


def record_step(model, target, compute_loss, **options):
    recorder = Recorder()
    optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad])
    uda = udar.attach(model.train(), optimizer, target=[target], regularizers=[recorder], **options)
    uda(compute_loss()).backward()
    return recorder, uda


def create_tokens(length, batch_size=8):
    lengths = torch.linspace(2, length, batch_size).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1, 30, mask.shape) * mask, "attention_mask": mask}


@pytest.mark.parametrize("seed", range(5))
def test_drawn_positions_are_valid_and_uniform(seed):
    torch.manual_seed(seed)
    mask = torch.rand(4, 50) < torch.tensor([0.0, 0.1, 0.5, 1.0])[:, None]
    activations = Activations(torch.zeros(4, 50, 1), torch.zeros(4, 50, 1), mask=mask)
    samples, positions = activations.draw_positions(40)
    assert mask[samples, positions].all()
    expected = 40 * mask.sum(dim=1) / mask.sum()
    assert (samples.bincount(minlength=4) - expected).abs().max() <= 2


def test_ignored_pixels_enter_no_statistic():
    images, labels = torch.randn(4, 2, 6, 6), torch.randint(3, (4, 6, 6))
    labels[0], labels[:, :, 3:] = 255, 255
    images[:, 0][labels == 255] = 30
    model = nn.Conv2d(2, 3, 1)
    recorder, _ = record_step(
        model,
        torch.randn(3, 2, 5, 7),
        lambda: F.cross_entropy(model(images), labels, ignore_index=255),
    )
    assert recorder.batch.source_features.abs().max() < 9
    assert recorder.batch.target_logits.shape == (3 * 5 * 7, 3)


def test_default_view_keeps_pixels_in_place():
    model, images = nn.Conv2d(1, 2, 1), torch.randn(1, 1, 9, 9)
    labels = torch.randint(2, (1, 9, 9))
    batch = record_step(model, images, lambda: F.cross_entropy(model(images), labels))[0].batch
    views = torch.cat([batch.target_features, batch.augmented_features], dim=1)
    assert not torch.equal(*views.T)
    assert views.T.corrcoef().min() > 0.999


def test_sigmoid_segmentation_is_told_from_softmax():
    model, images = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 5, 5)

    def compute_dice_loss():
        probabilities, labels = model(images).sigmoid(), images[:, :1] > 0
        return 1 - 2 * (probabilities * labels).sum() / (probabilities + labels).sum()

    recorder, _ = record_step(model, images, compute_dice_loss, task="segmentation")
    assert recorder.task.activation == "sigmoid"


@pytest.mark.parametrize("name", ["deeplabv3", "lraspp", "segformer", "upernet"])
def test_library_segmentation_models_run(name):
    images, labels = torch.randn(2, 3, 64, 64), torch.randint(5, (2, 64, 64))
    if name in ("deeplabv3", "lraspp"):
        create_model = getattr(segmentation, f"{name}_mobilenet_v3_large")
        model = create_model(weights_backbone=None, num_classes=5)
    elif name == "segformer":
        config = transformers.SegformerConfig(num_labels=5, depths=[1] * 4)
        model = transformers.SegformerForSemanticSegmentation(config)
    else:
        stages = [f"stage{index}" for index in range(1, 5)]
        backbone = transformers.ResNetConfig(
            hidden_sizes=[8] * 4, depths=[1] * 4, out_features=stages
        )
        config = transformers.UperNetConfig(
            backbone_config=backbone, hidden_size=12, auxiliary_in_channels=8, num_labels=5
        )
        model = transformers.UperNetForSemanticSegmentation(config)

    def compute_loss():
        if name in ("deeplabv3", "lraspp"):
            return F.cross_entropy(model(images)["out"], labels)
        return model(pixel_values=images, labels=labels).loss

    recorder, uda = record_step(model, torch.randn(2, 3, 64, 96), compute_loss)
    assert uda.task.name == "segmentation"
    expected_count = {"deeplabv3": 256, "lraspp": 40 + 128, "segformer": 256, "upernet": 12}[name]
    assert recorder.batch.target_features.shape[1] == expected_count
    assert udar.diagnose(model, [(images, labels)], [images]).task == "segmentation"


@pytest.mark.parametrize("wrapper", [None, "modules_to_save", "lora_head"])
@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_text_classifier_logits_are_the_models_own(family, wrapper):
    config = transformers.AutoConfig.for_model(
        family, **TEXT_SIZES, intermediate_size=8, num_labels=3, pad_token_id=0
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    if wrapper == "modules_to_save":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    elif wrapper == "lora_head":
        name = {"bert": "classifier", "roberta": "out_proj", "llama": "score"}[family]
        options = {"target_modules": [name], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
    source, outputs = create_tokens(9) | {"labels": torch.arange(8) % 3}, []

    def compute_loss():
        outputs.append(model(**source))
        return outputs[0].loss

    recorder, uda = record_step(model, create_tokens(12), compute_loss)
    assert uda.task.name == "multiclass"
    torch.testing.assert_close(recorder.batch.source_logits, outputs[0].logits)
    expected = (model.eval()(**source).logits.argmax(dim=1) == source["labels"]).float().mean()
    assert udar.diagnose(model, [source], [create_tokens(5)]).source_accuracy == expected


class Tagger(nn.Module):
    def __init__(self, is_pooled):
        super().__init__()
        self.head, self.is_pooled = nn.Linear(4, 3), is_pooled

    def forward(self, x, padding_mask):
        logits = self.head(x).masked_fill(padding_mask[..., None], 0)
        return logits.sum(dim=1) if self.is_pooled else logits.mT


@pytest.mark.parametrize("is_pooled", [True, False])
def test_padded_values_enter_no_statistic(is_pooled):
    def record_with_padding(value):
        torch.manual_seed(0)
        model, is_padding = Tagger(is_pooled), create_tokens(7)["attention_mask"] == 0
        inputs = torch.randn(8, 7, 4).masked_fill(is_padding[..., None], value), is_padding
        labels = torch.randint(3, (8,) if is_pooled else (8, 7))
        recorder, _ = record_step(model, inputs, lambda: F.cross_entropy(model(*inputs), labels))
        return {name: x for name, x in vars(recorder.batch).items() if torch.is_tensor(x)}

    torch.testing.assert_close(record_with_padding(50.0), record_with_padding(0.0))


def test_image_padding_is_not_perturbed():
    images, mask = torch.randn(2, 3, 8, 8), torch.arange(8).expand(2, 8, 8) < 5
    is_changed = perturb_batch(images, valid_mask=mask) != images
    assert torch.equal(is_changed, mask[:, None].expand_as(images))


def test_numeric_and_categorical_inputs_are_diagnosed():
    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 3)

        def forward(self, numeric, category):
            return self.head(numeric + self.embedding(category))

    model, inputs = Tabular(), (torch.randn(16, 4), torch.randint(5, (16,)))
    labels = model(*inputs).argmax(dim=1)
    recorder, _ = record_step(model, inputs, lambda: F.cross_entropy(model(*inputs), labels))
    assert recorder.batch.augmented_logits.shape == (16, 3)
    assert udar.diagnose(model, [(*inputs, labels)], [inputs]).source_accuracy == 1
