"""Perturbed views of target inputs, for consistency training."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import tree_leaves, tree_map_only
from ..precision import disable_autocast, promote_to_float32
from ..validation import describe_value
from .conversion import convert_like, validate_like
from .model_call import Inputs, ModelCall
from .padding import find_valid_mask

type Augment = Callable[[Any], Any]

_MAX_ZOOM, _MAX_TRANSLATION, _MAX_COLOUR_CHANGE = 0.2, 0.1, 0.3
_MAX_DENSE_COLOUR_CHANGE = 0.15
_MASK_GRID_SIZE, _MASK_PROBABILITY = 8, 0.15
_NOISE_SCALE = 0.1
# A last dimension this small, after a larger second one, holds an image's channels.
_MAX_CHANNEL_COUNT = 4


def augment_inputs(
    augment: Augment, source: ModelCall, inputs: Inputs, keeps_positions: bool = False
) -> Inputs:
    """Apply `augment` to copies of `inputs`, which replace those of the call `source`.

    It receives one tensor, a tuple of positional tensors, or a dict by name, and returns the same.
    """
    if augment is perturb_batch:
        valid_mask = find_valid_mask(source.replace_inputs(inputs))
        augment = functools.partial(augment, valid_mask=valid_mask, keeps_positions=keeps_positions)
    tensors = [tensor.clone() for tensor in inputs.values()]
    names = [source.get_keys(path)[-1] for path in inputs]
    batch: Any = tuple(tensors)
    if len(inputs) == 1:
        batch = tensors[0]
    elif any(isinstance(path[-1], str) for path in inputs) and len(set(names)) == len(names):
        batch = dict(zip(names, tensors, strict=True))
    result = augment(batch)
    if isinstance(result, Mapping):
        views = [result.get(name) for name in names]
    else:
        views = list(result) if isinstance(result, tuple | list) else [result]
    if len(views) != len(inputs):
        raise ValueError(
            f"Expected augment to return {len(inputs)} tensors, got {describe_value(result)}."
        )
    return {
        path: convert_like(
            validate_like(view, tensor, f"the augmented {source.format_path(path)}"), tensor
        )
        for (path, tensor), view in zip(inputs.items(), views, strict=True)
    }


def perturb_batch(
    batch: Any, valid_mask: Tensor | None = None, keeps_positions: bool = False
) -> Any:
    """Perturb the first input by its kind, on its device. This is the default `augment`.

    Integer inputs are returned unchanged, except for images and for tokens with an attention mask.
    Padding, where `valid_mask` is false, is unchanged and enters no statistic. With
    `keeps_positions`, no floating-point value is moved or hidden.
    """
    if isinstance(batch, Mapping) and "attention_mask" in batch:
        return {**batch, "attention_mask": _mask_tokens(batch["attention_mask"])}
    inputs = tree_leaves(batch)[0]
    is_byte_image = inputs.dtype == torch.uint8 and inputs.ndim == 4
    if not (inputs.is_floating_point() or is_byte_image):
        return batch
    view = promote_to_float32(inputs)
    is_channels_last = view.ndim == 4 and view.shape[3] <= _MAX_CHANNEL_COUNT < view.shape[1]
    view = view.movedim(3, 1) if is_channels_last else view
    valid_mask = _broadcast_mask(valid_mask, view)
    with disable_autocast(view):
        if view.ndim != 4:
            perturbed = _perturb_features(view, valid_mask, hides_values=not keeps_positions)
        elif keeps_positions or valid_mask is not None:
            perturbed = _jitter_colours(view, _MAX_DENSE_COLOUR_CHANGE, valid_mask)
        else:
            perturbed = _jitter_colours(_warp_images(view), _MAX_COLOUR_CHANGE, hides_patches=True)
    view = perturbed if valid_mask is None else perturbed.where(valid_mask, view)
    view = view.movedim(1, 3) if is_channels_last else view
    if is_byte_image:
        view = view.round().clamp(0, 255).byte()
    return tree_map_only(Tensor, lambda tensor: view if tensor is inputs else tensor, batch)


def _broadcast_mask(mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    """Give `mask` the channel dimension of `inputs`. Return None if it does not fit."""
    if mask is None or mask.shape == inputs.shape:
        return mask
    if inputs.ndim != 4 and mask.shape == inputs.shape[:-1]:
        return mask[..., None]
    return mask[:, None] if mask.shape[1:] == inputs.shape[2:] else None


def _compute_moments(
    values: Tensor, dimensions: tuple[int, ...], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean of the `values` in `mask`."""
    if mask is None:
        return torch.std_mean(values, dimensions, correction=0, keepdim=True)
    count = mask.sum(dimensions, keepdim=True).clamp_min(1)
    mean = values.where(mask, 0).sum(dimensions, keepdim=True) / count
    variance = (values - mean).where(mask, 0).square().sum(dimensions, keepdim=True) / count
    return variance.sqrt(), mean


def _warp_images(images: Tensor) -> Tensor:
    """Zoom and translate. A flip or rotation may change a label."""
    zoom = 1 + _draw_uniform(images, _MAX_ZOOM, len(images), 2)
    # affine_grid's coordinates span 2 units.
    translation = _draw_uniform(images, 2 * _MAX_TRANSLATION, len(images), 2, 1)
    transform = torch.cat([zoom.diag_embed(), translation], dim=2)
    grid = F.affine_grid(transform, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jitter_colours(
    images: Tensor, bound: float, valid_mask: Tensor | None = None, hides_patches: bool = False
) -> Tensor:
    """Change each channel's contrast and brightness by up to `bound` times its deviation."""
    std, mean = _compute_moments(images, (2, 3), valid_mask)
    contrast, brightness = _draw_uniform(images, bound, 2, *images.shape[:2], 1, 1)
    centred = (images - mean) * (1 + contrast)
    if hides_patches:
        cells = images.new_empty(len(images), 1, _MASK_GRID_SIZE, _MASK_GRID_SIZE)
        centred *= F.interpolate(cells.bernoulli_(1 - _MASK_PROBABILITY), images.shape[2:])
    return centred + mean + std * brightness


def _perturb_features(features: Tensor, valid_mask: Tensor | None, hides_values: bool) -> Tensor:
    """Add noise, and replace values by their batch mean, each at its feature's scale."""
    std, mean = _compute_moments(features, (0,), valid_mask)
    noisy = torch.addcmul(features, std, torch.randn_like(features), value=_NOISE_SCALE)
    if not hides_values:
        return noisy
    return torch.where(torch.rand_like(features) < _MASK_PROBABILITY, mean, noisy)


def _mask_tokens(attention_mask: Tensor) -> Tensor:
    """Hide random tokens, but never the first, from which classifiers usually read."""
    keep_mask = torch.rand(attention_mask.shape, device=attention_mask.device) >= _MASK_PROBABILITY
    keep_mask[..., 0] = True
    return attention_mask * keep_mask


def _draw_uniform(like: Tensor, bound: float, *shape: int) -> Tensor:
    return like.new_empty(shape).uniform_(-bound, bound)
