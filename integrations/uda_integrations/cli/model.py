"""Create, initialize, export and load the timm model."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import create_transform, resolve_model_data_config
from timm.models import resolve_model_input_args, save_for_hf
from torch import nn

from uda_regularizers.diagnostics.embedding import compute_embedding, iterate_calls
from uda_regularizers.models.heads import find_heads, get_in_features
from uda_regularizers.tasks.task import MULTICLASS

from .data import Transform
from .files import TEMPORARY_PREFIX
from .output import read_manifest

_PROBE_DECAY, _PROBE_ITERATIONS = 1e-3, 100
_MIN_CROP_AREA = 0.6


def create_model(name: str, image_size: int, class_count: int) -> Any:
    """Return the pretrained model, whose `pretrained_cfg` has the preprocessing of this fit."""
    try:
        options = resolve_model_input_args(name, {"img_size": image_size})
        model: Any = timm.create_model(pretrained=True, num_classes=class_count, **options)
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"Cannot run --model {name} at --image-size {image_size}: {error}"
        ) from None
    preprocessing = {"input_size": (3, image_size, image_size), "crop_pct": 1.0}
    model.pretrained_cfg = model.pretrained_cfg | preprocessing | {"crop_mode": "center"}
    return model


def create_image_transform(model: nn.Module, **options: Any) -> Transform:
    """Training adds only a random crop, as a flip or another colour may change an image's class."""
    return create_transform(
        **resolve_model_data_config(model),
        **options,
        scale=(_MIN_CROP_AREA, 1.0),
        hflip=0.0,
        color_jitter=0.0,
    )


def fit_head(model: nn.Module, batches: Iterable[Any], sample_count: int) -> None:
    """Fit the head to the pretrained features, so that its first gradients do not distort them."""
    heads = find_heads(model)
    calls = iterate_calls(model, batches, heads[0].weight, "source")
    embedding, _ = compute_embedding(model, heads, calls, sample_count, "source", MULTICLASS)
    features, logits, labels = embedding
    assert labels is not None
    mean = features.mean(dim=0)
    scale = (features - mean).square().sum(dim=1).mean().sqrt().clamp_min(1e-6)
    inputs = (features - mean) / scale
    probe = nn.Linear(features.shape[1], logits.shape[1], device=features.device)
    optimizer = torch.optim.LBFGS(
        probe.parameters(), max_iter=_PROBE_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = _PROBE_DECAY * probe.weight.square().sum() / logits.shape[1]
        loss = F.cross_entropy(probe(inputs), labels) + penalty
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    with torch.no_grad():
        weight = probe.weight / scale
        chunks = weight.split([get_in_features(head) for head in heads], dim=1)
        for head, chunk in zip(heads, chunks, strict=True):
            # The model averages its heads' outputs.
            head.weight.copy_(len(heads) * chunk.reshape(head.weight.shape))
            if head.bias is not None:
                head.bias.copy_(probe.bias - weight @ mean)


def export_model(model: nn.Module, class_names: Sequence[str], directory: Path) -> None:
    """Write `model.safetensors` and `config.json`, each atomically."""
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=directory) as staging:
        options = {"label_names": list(class_names)}
        data_config = resolve_model_data_config(model)
        save_for_hf(model, staging, options, safe_serialization=True, data_config=data_config)
        for path in sorted(Path(staging).iterdir(), reverse=True):
            # safetensors creates its file readable only by the owner.
            path.chmod((Path(staging) / "config.json").stat().st_mode)
            path.replace(directory / path.name)


def load_model(directory: Path) -> Any:
    """Return the exported model in eval mode, on the GPU if there is one."""
    is_started = read_manifest(directory) is not None
    for name in ("config.json", "model.safetensors"):
        if not (directory / name).is_file():
            hint = (
                "Repeat `uda fit` to finish it." if is_started else "Pass the output of `uda fit`."
            )
            raise ValueError(f"Expected {name} in {str(directory)!r}, found none. {hint}")
    try:
        model: Any = timm.create_model(f"local-dir:{directory}", pretrained=True)
    except Exception as error:  # json, safetensors and timm each have their own types.
        raise ValueError(f"Cannot load the model in {str(directory)!r}: {error!r}") from error
    if not model.pretrained_cfg.get("label_names"):
        raise ValueError(f"Expected label_names in {directory / 'config.json'}, found none.")
    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
