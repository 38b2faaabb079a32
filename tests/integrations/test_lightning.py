import gzip
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BackboneFinetuning, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import uda_regularizers as udar
from tests.harness import (
    RECIPES,
    Run,
    create_batch,
    create_network,
    create_target_batches,
    mirror_images,
    parametrize_recipes,
)
from tests.helpers import measure_error
from uda_integrations.lightning import Adaptation

pytestmark = pytest.mark.usefixtures("fixed_noise")


class ModuleWithoutForward(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = create_network()

    def training_step(self, batch, _):
        return {"loss": F.cross_entropy(self.net(batch[0]), batch[1])}

    def validation_step(self, batch, _):
        self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

    def val_dataloader(self):
        return DataLoader([create_batch(9)], batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class ModuleWithForward(ModuleWithoutForward):
    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


def fit_module(
    recipe="all_exact",
    module_factory=ModuleWithForward,
    checkpoint_path=None,
    callback=None,
    batches=None,
    **options,
):
    callback = callback or create_callback(recipe)
    trainer = create_trainer([callback], **options)
    loader = DataLoader(batches or [create_batch(seed) for seed in range(3)], batch_size=None)
    trainer.fit(module_factory(), loader, ckpt_path=checkpoint_path, weights_only=True)
    return trainer, callback


def create_callback(recipe, target=None, **options):
    regularizers = RECIPES[recipe]() if isinstance(recipe, str) else recipe
    target = target or create_target_batches()
    return Adaptation(target, regularizers, total_steps=8, augment=mirror_images, **options)


def create_trainer(callbacks, callbacks_before=(), callbacks_after=(), **options):
    output_options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = output_options | {"max_epochs": 1, "enable_checkpointing": False} | options
    callbacks = [*callbacks_before, *callbacks, *callbacks_after]
    return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options)


def get_parameters(trainer, callback):
    return [*trainer.lightning_module.parameters(), *callback.uda.parameters()]


@parametrize_recipes
@pytest.mark.parametrize("module_factory", [ModuleWithoutForward, ModuleWithForward])
def test_callback_matches_manual_loop(recipe, module_factory):
    actual = get_parameters(*fit_module(recipe, module_factory))
    expected = Run(recipe).train_steps(3).copy_parameters()
    assert measure_error(actual, expected) < 1e-6


def test_callback_resumes_from_a_trainer_checkpoint(tmp_path):
    fit_module()[0].save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit_module(checkpoint_path=tmp_path / "last.ckpt", max_epochs=2)
    assert measure_error(get_parameters(*resumed), get_parameters(*fit_module(max_epochs=2))) == 0


def test_callback_logs_under_accumulation_clipping_and_bf16(tmp_path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "precision": "bf16-mixed"}
    trainer, callback = fit_module(logger=CSVLogger(tmp_path), log_every_n_steps=1, **options)
    assert callback.uda.step == trainer.global_step == 2
    assert "uda/kl_target_source" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert not {"forward", "training_step"} & vars(trainer.lightning_module).keys()


def test_training_step_that_bypasses_forward_requires_model_argument():
    class ModuleBypassingForward(ModuleWithoutForward):
        forward = ModuleWithForward.forward

    with pytest.raises(RuntimeError, match="model='model'"):
        fit_module(module_factory=ModuleBypassingForward)
    callback = create_callback("all_exact", model="net")
    assert fit_module(module_factory=ModuleBypassingForward, callback=callback)[1].uda.step == 3


@pytest.mark.parametrize("source_type", ["tuple", "dict"])
@pytest.mark.parametrize("wrap_target", [lambda images: images, lambda images: (images, "label")])
def test_target_batches_pass_through_the_transfer_hooks(source_type, wrap_target):
    class NormalizingModule(ModuleWithForward):
        def on_before_batch_transfer(self, batch, _):
            images, labels = batch.values() if isinstance(batch, dict) else batch
            return images / 2, labels

        def on_after_batch_transfer(self, batch, _):
            images, labels = batch
            return images - 5, labels

    source = [(2 * (images + 5), labels) for images, labels in map(create_batch, range(3))]
    if source_type == "dict":
        source = [{"image": images, "label": labels} for images, labels in source]
    target = [wrap_target(2 * (images + 5)) for images in create_target_batches()]
    trainer, callback = fit_module(
        module_factory=NormalizingModule,
        callback=create_callback("all_exact", target),
        batches=source,
    )
    assert measure_error(get_parameters(trainer, callback), get_parameters(*fit_module())) < 1e-5
    assert "convert_input" not in vars(trainer.precision_plugin)


def test_callback_resumes_when_the_strategy_restores_after_setup(tmp_path):
    class LateRestoreStrategy(SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    fit_module()[0].save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit_module(
        checkpoint_path=tmp_path / "last.ckpt", max_epochs=2, strategy=LateRestoreStrategy()
    )
    assert resumed[1].uda.step == 6
    assert measure_error(get_parameters(*resumed), get_parameters(*fit_module(max_epochs=2))) == 0


@pytest.mark.parametrize("strategy_class", [DeepSpeedStrategy, FSDPStrategy])
def test_flattening_strategies_are_rejected(strategy_class):
    trainer = SimpleNamespace(strategy=object.__new__(strategy_class))
    with pytest.raises(ValueError, match=strategy_class.__name__):
        Adaptation().setup(trainer, ModuleWithoutForward(), "fit")


@pytest.mark.parametrize("position", ["callbacks_before", "callbacks_after"])
def test_backbone_finetuning_trains_and_resumes(tmp_path, position):
    class FinetunedModule(ModuleWithForward):
        backbone = property(lambda self: self.net[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[1:].parameters(), lr=0.05, momentum=0.9)

    def finetune_module(**options):
        return fit_module(
            module_factory=FinetunedModule, **{position: [BackboneFinetuning(1)]}, **options
        )

    # Save while the backbone is frozen, because Lightning freezes it again on resume.
    finetune_module(max_epochs=1)[0].save_checkpoint(tmp_path / "last.ckpt")
    resumed = finetune_module(max_epochs=3, checkpoint_path=tmp_path / "last.ckpt")
    actual = get_parameters(*resumed)
    expected = get_parameters(*finetune_module(max_epochs=3))
    assert measure_error(actual, expected) == 0
    assert not torch.equal(
        resumed[0].lightning_module.backbone.weight, FinetunedModule().backbone.weight
    )
    resumed[0].save_checkpoint(tmp_path / "last.ckpt")
    assert finetune_module(max_epochs=4, checkpoint_path=tmp_path / "last.ckpt")[1].uda.step == 12


def test_callback_restarts_for_a_new_model_and_continues_for_the_same():
    trainer, callback = fit_module("InformationDiscriminator")
    expected = [value.clone() for value in get_parameters(trainer, callback)]
    trainer, _ = fit_module(callback=callback)
    assert measure_error(get_parameters(trainer, callback), expected) == 0
    fit_module(module_factory=lambda: trainer.lightning_module, callback=callback)
    assert callback.uda.step == 6


@pytest.mark.parametrize("finder", ["tuner", "callbacks_before", "callbacks_after"])
def test_learning_rate_search_leaves_no_adapter_state(tmp_path, finder):
    module, callback = ModuleWithForward(), create_callback("InformationDiscriminator")
    loader = DataLoader([create_batch(seed) for seed in range(3)], batch_size=None)
    options = {"default_root_dir": tmp_path}
    if finder != "tuner":
        options[finder] = [LearningRateFinder(num_training_steps=15, update_attr=False)]
    trainer = create_trainer([callback], max_epochs=6, **options)
    if finder == "tuner":
        Tuner(trainer).lr_find(module, loader, num_training=15, update_attr=False)
    trainer.fit(module, loader)
    assert callback.uda.step == trainer.global_step == 18


def test_version_1_checkpoint_restores_the_optimizer_state(tmp_path):
    """Release 0.2.0 wrote the file after three steps. It is never regenerated."""
    path, archive = (
        tmp_path / "version_1.ckpt",
        Path(__file__).with_name("lightning_version_1.ckpt.gz"),
    )
    path.write_bytes(gzip.decompress(archive.read_bytes()))
    regularizers = [udar.InformationDiscriminator(0.5, hidden_sizes=[2])]
    _, callback = fit_module(regularizers, checkpoint_path=path)
    stored_states = torch.load(path, weights_only=True)["optimizer_states"][0]["state"]
    actual = [
        state["momentum_buffer"] for state in callback.state_dict()["_extra_state"]["optimizer"]
    ]
    expected = [stored_states[index]["momentum_buffer"] for index in range(8, 12)]
    assert measure_error(actual, expected) == 0
    assert callback.uda.step == 3


@pytest.mark.parametrize("module_class", [ModuleWithoutForward, ModuleWithForward])
def test_compiled_module_stays_compiled_in_every_step(module_class):
    torch.compiler.reset()
    callback, compiled_steps = create_callback("CorrelationAlignment"), set()

    def record_calls(graph_module, _):
        def run_graph(*args):
            if torch.is_grad_enabled():
                compiled_steps.add(int(callback.uda.step))
            return graph_module(*args)

        return run_graph

    trainer, _ = fit_module(
        module_factory=lambda: torch.compile(module_class(), backend=record_calls),
        callback=callback,
    )
    assert compiled_steps == {0, 1, 2}
    expected = Run("CorrelationAlignment").train_steps(3).copy_parameters()
    assert measure_error(get_parameters(trainer, callback), expected) < 1e-5


def test_model_checkpoint_monitors_the_label_free_score(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="uda/score", mode="max")
    trainer, _ = fit_module("KLAlignment", callbacks_after=[checkpoint], enable_checkpointing=True)
    expected = udar.diagnose(trainer.lightning_module, [create_batch(9)], create_target_batches())
    assert checkpoint.best_model_score.item() == pytest.approx(expected.score, abs=0.05)
    assert expected.source_accuracy > 0.1


def test_non_finite_validation_data_gives_the_worst_score():
    class Module(ModuleWithForward):
        def val_dataloader(self):
            return DataLoader([(create_batch(9)[0] * torch.nan, create_batch(9)[1])], None)

    with pytest.warns(UserWarning, match="finite logits"):
        trainer, _ = fit_module("KLAlignment", Module)
    assert trainer.callback_metrics["uda/score"] == -torch.inf
