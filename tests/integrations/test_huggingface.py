import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.utils.data import IterableDataset

import uda_regularizers as udar
from tests.harness import RECIPES, mirror_images, parametrize_recipes
from tests.helpers import measure_error
from uda_integrations.huggingface import AdaptationTrainer

pytestmark = pytest.mark.usefixtures("fixed_noise")

IMAGES = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 3
SOURCE = [
    {"pixel_values": x, "labels": y, "domains": y % 2} for x, y in zip(IMAGES, LABELS, strict=True)
]
TARGET = [{"pixel_values": x + 1} for x in IMAGES]


def create_vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, num_labels=3
    )
    return transformers.ViTForImageClassification(config)


def create_resnet():
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    return transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, num_labels=3)
    )


def create_trainer(
    output_directory, regularizers, model_factory=create_vit, target=TARGET, **options
):
    options = {
        "per_device_train_batch_size": 16,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    } | options
    arguments = transformers.TrainingArguments(
        output_directory, use_cpu=True, disable_tqdm=True, **options
    )
    source = (
        SOURCE
        if any(getattr(regularizer, "num_sources", 1) > 1 for regularizer in regularizers)
        else [
            {"pixel_values": sample["pixel_values"], "labels": sample["labels"]}
            for sample in SOURCE
        ]
    )
    return AdaptationTrainer(
        model_factory(),
        arguments,
        train_dataset=source,
        target_dataset=target,
        regularizers=regularizers,
        attach_options={"augment": mirror_images},
    )


@parametrize_recipes
def test_trainer_matches_manual_loop_under_accumulation(recipe, tmp_path):
    regularizers, model = RECIPES[recipe](), create_vit()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = create_trainer(
        tmp_path, regularizers, per_device_train_batch_size=8, gradient_accumulation_steps=2
    )
    target = trainer.get_target_dataloader()
    torch.manual_seed(trainer.args.seed)
    uda = udar.attach(
        model,
        optimizer,
        target=target,
        regularizers=copy.deepcopy(regularizers),
        total_steps=2,
        augment=mirror_images,
    )
    for _ in range(2):
        optimizer.zero_grad()
        for images, labels in zip(IMAGES.split(8), LABELS.split(8), strict=True):
            (uda(F.cross_entropy(model(images).logits, labels)) / 2).backward()
        optimizer.step()
    torch.manual_seed(trainer.args.seed)
    trainer.train()
    # In the trainer the model computes the loss, which the finite difference then covers too.
    tolerance = 3e-5 if "finite_difference" in recipe else 1e-6
    assert measure_error(trainer.model.parameters(), model.parameters()) < tolerance
    assert measure_error(trainer.model.parameters(), create_vit().parameters()) > 1e-4


def test_trainer_logs_evaluates_and_resumes(tmp_path):
    def create_saving_trainer():
        regularizers = [udar.KLAlignment(0.1), udar.InformationDiscriminator(1, num_sources=2)]
        save_options = {"save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
        # ResNet, because the upstream Trainer fails to restore ViT's renamed weights.
        return create_trainer(
            tmp_path, regularizers, create_resnet, max_steps=4, optim="adamw_torch", **save_options
        )

    uninterrupted, resumed = create_saving_trainer(), create_saving_trainer()
    uninterrupted.train()
    assert "uda/discriminator_loss" in uninterrupted.state.log_history[0]
    assert uninterrupted.evaluate(SOURCE)["eval_loss"] > 0
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.uda.step == 4
    assert measure_error(resumed.uda.parameters(), uninterrupted.uda.parameters()) < 1e-6
    assert measure_error(resumed.model.parameters(), uninterrupted.model.parameters()) < 1e-6


class TargetStream(IterableDataset):
    def __iter__(self):
        return iter(TARGET)


def load_target_images(trainer):
    return torch.cat([batch["pixel_values"] for batch in trainer.get_target_dataloader()])


def test_unused_target_columns_are_removed(tmp_path):
    target = [sample | {"image": Image.new("RGB", (8, 8))} for sample in TARGET]
    models = []
    for dataset in (target, TARGET):
        trainer = create_trainer(tmp_path, [udar.CorrelationAlignment()], target=dataset)
        trainer.train()
        models.append(trainer.model.parameters())
    assert measure_error(*models) == 0


def test_target_loader_follows_dataloader_arguments(tmp_path):
    options = {"per_device_train_batch_size": 6, "dataloader_drop_last": True}
    assert len(load_target_images(create_trainer(tmp_path, [], **options))) == 12
    options = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 3}
    trainer = create_trainer(tmp_path, [], dataloader_persistent_workers=True, **options)
    loader = trainer.get_target_dataloader()
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (1, 3, True)


def test_data_seed_determines_target_order(tmp_path):
    first, same_data_seed, other_data_seed = (
        load_target_images(create_trainer(tmp_path, [], seed=seed, data_seed=data_seed))
        for seed, data_seed in ((0, 5), (1, 5), (0, 6))
    )
    assert torch.equal(first, same_data_seed)
    assert not torch.equal(first, other_data_seed)


@pytest.mark.parametrize("target", [TARGET, TargetStream()], ids=["indexable", "iterable"])
def test_processes_partition_the_target(tmp_path, monkeypatch, target):
    trainer = create_trainer(tmp_path, [], target=target, per_device_train_batch_size=4)
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    shards = []
    for process_index in range(2):
        monkeypatch.setattr(transformers.TrainingArguments, "process_index", process_index)
        shards.append(load_target_images(trainer)[:, 0, 0, 0])
    assert torch.equal(torch.cat(shards).sort().values, (IMAGES + 1)[:, 0, 0, 0].sort().values)


def test_max_grad_norm_includes_regularizer_parameters(tmp_path):
    discriminator = udar.InformationDiscriminator(1, num_features=8)
    options = {"max_steps": 1, "learning_rate": 1.0, "max_grad_norm": 0.01}
    trainer = create_trainer(tmp_path, [discriminator], **options)
    parameters = [*trainer.model.parameters(), *discriminator.parameters()]
    initial_values = copy.deepcopy(parameters)
    trainer.train()
    updates = [new - old for new, old in zip(parameters, initial_values, strict=True)]
    assert torch.nn.utils.get_total_norm(updates).item() == pytest.approx(0.01, rel=1e-3)


def test_deepspeed_is_rejected(tmp_path):
    trainer = create_trainer(tmp_path, [udar.KLAlignment()])
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        trainer.train()


def test_best_model_is_chosen_by_the_label_free_score(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "metric_for_best_model": "uda/score"}
    trainer = create_trainer(tmp_path, RECIPES["KLAlignment"](), create_resnet, **options)
    trainer.eval_dataset = trainer.train_dataset
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    trainer.train()
    scores = [log["uda/score"] for log in trainer.state.log_history if "uda/score" in log]
    expected = udar.diagnose(trainer.model, [(IMAGES, LABELS)], [IMAGES + 1]).score
    assert scores[1:] == [pytest.approx(expected, abs=0.05)]
    assert trainer.state.best_metric == max(scores)
