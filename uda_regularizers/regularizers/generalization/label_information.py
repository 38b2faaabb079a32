"""Label-information control (Wang and Mao 2023, algorithm 1)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_compat import foreach_copy_
from ...functional import squared_distance
from ...models.heads import Head, find_heads, get_in_features, get_out_features
from ...models.unwrapping import gather_full_tensor
from ...precision import disable_autocast, promote_to_float32
from ...representations import Representations
from ..base import ModelInfo, Regularizer, Term
from ..registry import register_regularizer


@register_regularizer("cl")
class LabelInformationControl(Regularizer):
    """Adds `weight * |W - W'|^2`, where W' is a copy of the classifier W trained on pseudo-labels.

    Reads `target_features`, `(batch_size, num_features)`. The returned loss includes the
    cross-entropy that trains W', which has no gradient for anything else.

    Args:
        weight: The factor of the squared distance.
        head: The classifier. Only use without `attach` needs it.
        include_source: Also train W' on the pseudo-labels of `source_features`.

    Raises:
        ValueError: If an argument is out of range.
    """

    tasks = ("multiclass",)

    def __init__(
        self, weight: float = 0.01, *, head: nn.Module | None = None, include_source: bool = False
    ) -> None:
        super().__init__(weight)
        self.include_source = include_source
        self.copies = nn.ModuleList()
        # A plain list, so that the heads are not among this module's parameters and state.
        self._heads: list[Head] = []
        if head is not None:
            self.build(ModelInfo(find_heads(head, head), has_latent=False))

    def build(self, model: ModelInfo) -> None:
        for head in model.heads:
            if head.weight.shape[2:].numel() != 1 or get_out_features(head) < 2:
                raise ValueError(
                    "LabelInformationControl derives pseudo-labels from logits, so it expects "
                    f"a linear or 1x1 head with at least 2 outputs, got {head}. For regression use "
                    "the regularizers that need no classes."
                )
        self._heads = list(model.heads)
        self.copies = nn.ModuleList(
            nn.ParameterList(
                promote_to_float32(tensor).detach().clone() for tensor in _get_weights(head)
            )
            for head in self._heads
        )

    @torch.no_grad()
    def start(self) -> None:
        for head, copy in zip(self._heads, self.copies, strict=True):
            foreach_copy_(list(copy.parameters()), _get_weights(head))

    def compute(self, batch: Representations) -> Term:
        if not self._heads:
            raise ValueError(
                "Expected head, got None. Without attach, write "
                "LabelInformationControl(weight, head=model.fc)."
            )
        domains = batch.features() if self.include_source else [batch.get_matrix("target_features")]
        feature_counts = [get_in_features(head) for head in self._heads]
        if domains[0].shape[1] != sum(feature_counts):
            raise ValueError(
                f"Expected the head's {sum(feature_counts)} input features, "
                f"got {domains[0].shape[1]}."
            )
        weights = [
            [promote_to_float32(tensor) for tensor in _get_weights(head)] for head in self._heads
        ]
        copies: list[list[Tensor]] = [list(copy) for copy in self.copies]  # type: ignore[call-overload]
        with disable_autocast(domains[0]):
            losses = [
                F.cross_entropy(
                    F.linear(chunk, *copy),
                    F.linear(chunk, *_detach_all(head_weights)).argmax(dim=1),
                )
                for features in domains
                for chunk, head_weights, copy in zip(
                    features.detach().split_with_sizes(feature_counts, dim=1),
                    weights,
                    copies,
                    strict=True,
                )
            ]
        auxiliary_loss = sum(losses[1:], losses[0])
        distance = squared_distance(
            [tensor for head_weights in weights for tensor in head_weights],
            [tensor for copy in copies for tensor in _detach_all(copy)],
        )
        metrics = {"label_distance": distance, "auxiliary_loss": auxiliary_loss}
        return torch.add(auxiliary_loss, distance, alpha=self.weight), metrics


def _get_weights(head: Head) -> list[Tensor]:
    """Return the weight as a matrix, and the bias if there is one, gathered if sharded."""
    weight, *bias = (
        gather_full_tensor(tensor) for tensor in (head.weight, head.bias) if tensor is not None
    )
    return [weight.flatten(1), *bias]


def _detach_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors]
