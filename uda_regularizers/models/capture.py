"""Capture the features, logits and latents of a forward pass.

Training, diagnostics and the DomainBed integration all read a model through `FeatureCapture`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch_compat import tree_leaves, tree_map_only
from ..latent import Gaussian, Sampler
from ..validation import describe_value
from .activations import Activations, average_positions
from .dropout import DropoutTracker
from .heads import Head, broadcast_to_output, flatten_positions, get_spatial_shape
from .hooks import COMPILE_HINT, HookSet

type DrawLatent = Callable[[int, Tensor, Tensor], Gaussian | None]
"""From a head's index, features and logits to a Gaussian whose sample replaces those logits."""


@dataclass(eq=False)
class Recording:
    """The tensors recorded in one pass, by head index.

    Attributes:
        detaches_features: Whether the heads receive inputs without a gradient.
        valid_mask: `(batch_size, ...)`, false where the model's input is padding.
        head_inputs: The heads' inputs before dropout.
        head_outputs: Their outputs before sampling.
        forwarded_outputs: The copies that the hooks returned to the model.
    """

    draw_latent: DrawLatent | None = None
    detaches_features: bool = False
    valid_mask: Tensor | None = None
    head_inputs: dict[int, Tensor] = field(default_factory=dict)
    head_outputs: dict[int, Tensor] = field(default_factory=dict)
    forwarded_outputs: dict[int, Tensor] = field(default_factory=dict)
    latents: list[Gaussian] = field(default_factory=list)


class FeatureCapture:
    """Hooks on `heads` and on each `GaussianLatent`, which record between `start` and `stop`.

    As a context manager, it removes its hooks on exit.
    """

    def __init__(self, model: nn.Module, heads: Sequence[Head]) -> None:
        self.heads = list(heads)
        self.is_recording = False
        self._model = model
        self._recording = Recording()
        self._hooks = HookSet(lambda: self.is_recording)
        self._dropout = DropoutTracker(model, heads, self._hooks)
        for index, head in enumerate(heads):
            pre_hook = functools.partial(self._record_features, index)
            self._hooks.add_pre_hook(head, pre_hook, with_kwargs=True)
            self._hooks.add_post_hook(head, functools.partial(self._record_logits, index))
        for module in model.modules() if heads else ():
            if isinstance(module, Sampler):
                self._hooks.add_post_hook(module, self._record_latent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        self._hooks.remove()

    def start(self, recording: Recording) -> None:
        self._recording, self.is_recording = recording, True

    def stop(self) -> Recording:
        recording, self._recording, self.is_recording = self._recording, Recording(), False
        self._dropout.clear()
        return recording

    def run(
        self,
        forward: Callable[[], Any],
        draw_latent: DrawLatent | None = None,
        detaches_features: bool = False,
        valid_mask: Tensor | None = None,
    ) -> tuple[Any, Activations]:
        """Return the output of `forward()`, which runs the model once, and its activations."""
        self.start(Recording(draw_latent, detaches_features, valid_mask))
        try:
            output = forward()
        finally:
            recording = self.stop()
        return output, self.get_activations(recording, output)

    def get_activations(self, recording: Recording, output: Any) -> Activations:
        """Merge the heads of `recording`. In eval mode a model may skip its auxiliary heads.

        The result keeps the heads' positions unless `output`, the model's, has none.
        """
        if not self.heads:
            return Activations(torch.empty(0, 0), torch.empty(0, 0))
        outputs = recording.head_outputs
        missing = [head for index, head in enumerate(self.heads) if index not in outputs]
        if missing and (self._model.training or not outputs):
            raise self._create_missing_head_error(missing)
        indices = sorted(outputs)
        shapes = [get_spatial_shape(self.heads[index], outputs[index]) for index in indices]
        shape = max(shapes, key=math.prod)
        if min(map(math.prod, shapes)) == 1:
            pairs, shape = [self._pool_head(recording, index) for index in indices], ()
        else:
            pairs = [self._flatten_head(recording, index, shape) for index in indices]
        features, logits = zip(*pairs, strict=True)
        latent_fields = zip(*recording.latents, strict=True)
        activations = Activations.from_tensors([
            _concatenate(features),
            logits[0] if len(logits) == 1 else torch.stack(logits).mean(dim=0),
            *(_concatenate([tensor.flatten(1) for tensor in tensors]) for tensors in latent_fields),
        ])  # fmt: skip
        if not shape:
            return activations
        mask = resize_mask(recording.valid_mask, shape)
        activations = activations._replace(mask=mask, spatial_shape=shape)
        if (pooled_output := _find_pooled_output(output, activations.logits)) is None:
            return activations
        if len(indices) == 1:
            # A model may return one position's output, as a decoder returns its last token's.
            forwarded = flatten_positions(self.heads[0], recording.forwarded_outputs[indices[0]])
            is_returned = (forwarded == pooled_output[:, None]).all(dim=2)
            is_valid = is_returned | ~is_returned.any(dim=1, keepdim=True)
            activations = activations.restrict_mask(is_valid)
        return activations.pool_positions()

    def _flatten_head(
        self, recording: Recording, index: int, spatial_shape: tuple[int, ...]
    ) -> list[Tensor]:
        """Return a head's input and output as `(batch_size, positions, channels)`."""
        head, tensors = self.heads[index], (recording.head_inputs, recording.head_outputs)
        pair = [tensor_by_index[index] for tensor_by_index in tensors]
        if head.weight.ndim > 2:
            pair = [_resize_map(tensor, spatial_shape) for tensor in pair]
        return [flatten_positions(head, tensor) for tensor in pair]

    def _pool_head(self, recording: Recording, index: int) -> list[Tensor]:
        """Return a head's input and output as `(batch_size, channels)`."""
        output = recording.head_outputs[index]
        if output.ndim == 2:
            return [recording.head_inputs[index], output]
        shape = get_spatial_shape(self.heads[index], output)
        mask = resize_mask(recording.valid_mask, shape)
        pair = self._flatten_head(recording, index, shape)
        return [average_positions(tensor, mask) for tensor in pair]

    def _create_missing_head_error(self, missing: list[Head]) -> RuntimeError:
        if any(head not in self._model.modules() for head in missing):
            return RuntimeError(
                f"The head {missing} was replaced after attach, and the regularizers were built "
                "for it. Call uda.detach(), create a new optimizer, and attach again."
            )
        return RuntimeError(
            f"Expected the head to run in the forward pass, but {missing} did not. Pass the layer "
            f"that computes the logits as head=. {COMPILE_HINT}"
        )

    def _record_features(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, head = self._recording, self.heads[index]
        head_input = args[0] if args else kwargs["input"]
        if (is_repeated := index in recording.head_inputs) or head_input.ndim < 2:
            problem = "a second call" if is_repeated else describe_value(head_input)
            raise RuntimeError(
                f"Expected the head, {head}, to run once in a forward pass, on a batch; got "
                f"{problem}. Pass another head=, or call the regularizers on Representations."
            )
        features = recording.head_inputs[index] = self._dropout.undo_dropout(head_input)
        if not recording.detaches_features:
            return None
        recording.head_inputs[index] = features.detach()
        return tree_map_only(Tensor, Tensor.detach, (args, kwargs))

    def _record_logits(self, index: int, args: tuple[Any, ...], output: Tensor) -> Tensor:
        recording, head = self._recording, self.heads[index]
        recording.head_outputs[index], latent = output, None
        if recording.draw_latent is not None:
            latent = recording.draw_latent(index, *self._pool_head(recording, index))
        if latent is None:
            # The model or the user may later modify the logits in place.
            output = output.clone()
        elif output.ndim == 2:
            output = latent.sample.to(output.dtype, copy=True)
        else:
            noise = broadcast_to_output(head, latent.sample - latent.mean, output.ndim)
            output = output + noise.to(output.dtype)
        recording.latents += [latent] if latent else []
        recording.forwarded_outputs[index] = output
        return output

    def _record_latent(self, args: tuple[Any, ...], latent: Gaussian) -> Gaussian:
        self._recording.latents.append(latent)
        return latent._replace(sample=latent.sample.clone())


def resize_mask(mask: Tensor | None, spatial_shape: tuple[int, ...]) -> Tensor | None:
    """Return `mask` as `(batch_size, positions)`, or None if it has other dimensions."""
    if mask is None or mask.ndim != 1 + len(spatial_shape):
        return None
    if mask.shape[1:] != spatial_shape:
        mask = F.interpolate(mask[:, None].float(), spatial_shape, mode="nearest-exact") > 0
    return mask.flatten(1)


def _find_pooled_output(output: Any, head_output: Tensor) -> Tensor | None:
    """Return the model's first output, if it has one value for each sample and channel."""
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.ndim)
    tensor, (batch_size, _, channel_count) = next(tensors, None), head_output.shape
    if tensor is None or len(tensor) != batch_size or tensor.numel() != batch_size * channel_count:
        return None
    return tensor.reshape(batch_size, channel_count)


def _resize_map(tensor: Tensor, spatial_shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape[2:] == spatial_shape else F.interpolate(tensor, spatial_shape)


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=-1)
