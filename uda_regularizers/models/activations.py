"""The features and logits of a forward pass, and their reduction over positions to matrices."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..latent import Gaussian


class Activations(NamedTuple):
    """The results of one pass.

    `features` and `logits` are `(batch_size, channels)`, or `(batch_size, positions, channels)` if
    the model has an output for each pixel or token. The features and latents of several heads are
    concatenated, and their logits are averaged.

    Attributes:
        mask: `(batch_size, positions)`, false at padding. None means that all are valid.
        spatial_shape: The dimensions that were flattened to positions.
    """

    features: Tensor
    logits: Tensor
    latent: Gaussian | None = None
    mask: Tensor | None = None
    spatial_shape: tuple[int, ...] = ()

    @property
    def is_dense(self) -> bool:
        return self.logits.ndim == 3

    @property
    def tensors(self) -> list[Tensor]:
        return [self.features, self.logits, *(self.latent or ())]

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> Self:
        features, logits, *latent = tensors
        return cls(features, logits, Gaussian(*latent) if latent else None)

    def split(self, sizes: list[int]) -> list["Activations"]:
        """Return consecutive chunks of `sizes` samples."""
        chunks = zip(*(tensor.split_with_sizes(sizes) for tensor in self.tensors), strict=True)
        masks = [None] * len(sizes) if self.mask is None else self.mask.split_with_sizes(sizes)
        return [
            Activations.from_tensors(chunk)._replace(mask=mask, spatial_shape=self.spatial_shape)
            for chunk, mask in zip(chunks, masks, strict=True)
        ]

    def restrict_mask(self, mask: Tensor) -> "Activations":
        return self._replace(mask=mask if self.mask is None else mask & self.mask)

    def pool_positions(self) -> "Activations":
        """Return each sample's mean over its valid positions."""
        if not self.is_dense:
            return self
        features, logits = (average_positions(tensor, self.mask) for tensor in self.tensors[:2])
        return Activations(features, logits, self.latent)

    def draw_positions(
        self, count: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the sample and position indices of at most `count` valid positions, stratified.

        The length of the result depends on no tensor's values, so the host does not wait.
        """
        batch_size, position_count, _ = self.logits.shape
        count = min(count, total := batch_size * position_count)
        strata = torch.arange(count, device=self.logits.device)
        offsets = torch.randint(total, (count,), generator=generator, device=strata.device)
        if self.mask is None:
            indices = (strata * total + offsets) // count
        else:
            ranks = self.mask.flatten().cumsum(dim=0)
            valid_ranks = (strata * ranks[-1] + offsets * ranks[-1] // total) // count
            indices = torch.searchsorted(ranks, valid_ranks, right=True).clamp_max(total - 1)
        return indices // position_count, indices % position_count

    def select_positions(self, indices: tuple[Tensor, Tensor]) -> "Activations":
        """Return one row for each of the `indices` from `draw_positions`."""
        latent = [tensor[indices[0]] for tensor in self.latent or ()]
        return Activations.from_tensors([self.features[indices], self.logits[indices], *latent])


def average_positions(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of `(batch_size, positions, channels)` over the positions in `mask`."""
    if mask is None:
        return tensor.mean(dim=1)
    counts = mask.sum(dim=1, keepdim=True).clamp_min(1)
    return (tensor.where(mask[..., None], 0) / counts[..., None]).sum(dim=1)
