"""Run every Python block of the manual."""

import contextlib

import accelerate
import lightning
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.utils import NativeScaler
from torch.utils.data import DataLoader, TensorDataset

import uda_regularizers as udar
from examples.pipeline.experiments.methods import build_regularizers
from examples.pipeline.settings import make_settings
from tests.harness import create_batch, create_network
from tests.integrations.test_huggingface import SOURCE, TARGET, create_vit
from uda_regularizers.regularizers import registry

from .pages import DOCS, PAGES, read_blocks

# The blocks of these pages continue each other, and define all that they use.
PROGRAMS = ("tutorial", "new-methods", "without-attach")
SNIPPETS = {
    f"{page.stem}-{index}": block
    for page in PAGES
    if page.stem not in PROGRAMS
    for index, block in enumerate(read_blocks(page, "python"))
}


@pytest.fixture(autouse=True)
def _isolate_files_and_registry(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_REGISTRY", udar.get_registered_regularizers())


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = create_network()

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def create_namespace(block):
    """Return the names that a snippet takes from the reader's program."""
    (x, y), model = create_batch(0), create_network()
    source_loader = DataLoader(TensorDataset(x, y), 12)
    target_loader, batch = [x + 1], {"pixel_values": torch.randn(6, 3, 8, 8), "labels": y[:6]}
    if "**batch" in block or "AdaptationTrainer" in block:
        model, target_loader = create_vit(), [batch]
    if "local-dir:model" in block:
        options = {"label_names": ["a", "b"]}
        timm.models.save_for_hf(timm.create_model("test_vit", num_classes=2), "model", options)
    optimizer = torch.optim.SGD(model.parameters())
    attaches = "attach(" in block or "Adaptation" in block
    return {
        **{"torch": torch, "F": F, "udar": udar, "timm": timm, "lightning": lightning},
        **{"model": model, "optimizer": optimizer, "batch": batch, "x": x, "y": y},
        **{"x_labelled": x[:4], "y_labelled": y[:4], "source": SOURCE, "target": TARGET},
        **{"source_loader": source_loader, "source_validation_loader": source_loader},
        **{"module": Module(), "ModelCheckpoint": ModelCheckpoint, "accumulation": 2},
        "target_loader": target_loader,
        "uda": None if attaches else udar.attach(model, optimizer, target=target_loader),
        "scaler": torch.amp.GradScaler("cpu"),
        "amp_autocast": contextlib.nullcontext,
        "loss_scaler": NativeScaler("cpu"),
        "arguments": transformers.TrainingArguments("output", max_steps=2, use_cpu=True),
        # After the arguments, which reset Accelerate's global state.
        "accelerator": accelerate.Accelerator(cpu=True) if "accelerator" in block else None,
    }


def run_page(name):
    namespace = {"__name__": "example"}
    for block in read_blocks(DOCS / f"{name}.md", "python"):
        exec(block, namespace)
    return namespace


@pytest.mark.filterwarnings("ignore:.*(logging interval|tensorboardX)")
@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name):
    exec(SNIPPETS[name], namespace := create_namespace(SNIPPETS[name]))
    assert "loss" not in namespace or namespace["loss"].isfinite()


def test_tutorial_reaches_a_good_checkpoint():
    assert run_page("tutorial")["accuracy"] > 0.8


def test_examples_without_attach_train():
    assert run_page("without-attach")["encoder"].weight.grad.any()


def test_documented_method_runs_through_attach_and_the_pipeline():
    namespace = run_page("new-methods")
    assert namespace["uda"].metrics["mean_teacher"] > 0
    settings = make_settings("cpu", "usps-mnist", "mean_teacher", weight_factor=2.0)
    (regularizer,) = build_regularizers(settings, 1)
    assert (type(regularizer), regularizer.weight) == (namespace["MeanTeacher"], 0.6)


def test_labelled_target_samples_add_no_target_pass():
    block, calls = SNIPPETS["tasks-1"], []
    namespace = create_namespace(block)
    namespace["model"].register_forward_hook(lambda *_: calls.append(None))
    exec(block, namespace)
    namespace["loss"].backward()
    assert len(calls) == 3
