"""The input of a regularizer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import validation
from .functional import ramp
from .latent import Gaussian
from .precision import promote_to_float32


@dataclass(kw_only=True)
class Representations:
    """One step's source and target samples. Omit the fields that no regularizer needs.

    Args:
        source_features: `(source_size, num_features)`, the input of the classifier.
        target_features: `(target_size, num_features)`.
        source_logits: `(source_size, num_classes)`.
        target_logits: `(target_size, num_classes)`.
        source_latent: From `GaussianLatent.draw`, for `KLAlignment`.
        target_latent: Likewise.
        augmented_features: `target_features` of a perturbed view of the same samples.
        augmented_logits: `target_logits` of that view.
        teacher_features: `target_features` under the EMA teacher, without a gradient.
        teacher_logits: `target_logits` under the EMA teacher, without a gradient.
        domains: `(source_size,)`, each sample's source index. None means a single source.
        loss_slope: For regression, the root mean square of the task loss's gradient for one
            output, times the number of outputs in the batch. It gives a term the loss's unit.
        step: Optimizer steps taken. None turns schedules off, so that weights apply in full.
        host_step: `step` as an integer, if that is a tensor that would be slow to read.
        total_steps: Optimizer steps in the run. None means each schedule's default length.
    """

    source_features: Tensor | None = None
    target_features: Tensor | None = None
    source_logits: Tensor | None = None
    target_logits: Tensor | None = None
    source_latent: Gaussian | None = None
    target_latent: Gaussian | None = None
    augmented_features: Tensor | None = None
    augmented_logits: Tensor | None = None
    teacher_features: Tensor | None = None
    teacher_logits: Tensor | None = None
    domains: Tensor | None = None
    loss_slope: Tensor | None = None
    step: int | Tensor | None = None
    host_step: int | None = None
    total_steps: int | None = None

    def get_matrix(self, field: str) -> Tensor:
        """Validate and return a features or logits field.

        Args:
            field: The field's name.

        Returns:
            `(batch_size, columns)`, in float32 or wider.

        Raises:
            ValueError: If the field is None, empty or not a matrix.
        """
        value = getattr(self, field)
        if value is None:
            raise ValueError(f"Expected Representations.{field} for this regularizer, got None.")
        return promote_to_float32(validation.validate_matrix(field, value))

    def get_class_scores(self, field: str) -> Tensor:
        """Validate and return a logits field that scores exclusive classes.

        Args:
            field: The field's name.

        Returns:
            `(batch_size, num_classes)`, in float32 or wider.

        Raises:
            ValueError: If the field is None or has fewer than two columns.
        """
        logits = self.get_matrix(field)
        if logits.shape[1] < 2:
            raise ValueError(
                f"Expected {field} to hold scores of at least 2 classes, got 1 column. For "
                "regression, or a single logit, use the regularizers that need no classes."
            )
        return logits

    def features(self) -> tuple[Tensor, Tensor]:
        """Validate and return the features of both domains.

        Returns:
            `(source_size, num_features)` and `(target_size, num_features)`, in float32 or wider.

        Raises:
            ValueError: If either is None, or their feature counts differ.
        """
        source, target = self.get_matrix("source_features"), self.get_matrix("target_features")
        return validation.validate_feature_pair(source, target)

    def get_joint_domains(self, num_sources: int | None = None) -> Tensor:
        """Return the domain of each sample of `torch.cat(self.features())`.

        Args:
            num_sources: The exclusive upper bound of `domains`, if it is known.

        Returns:
            `(source_size + target_size,)`: 0 for the target, and 1 + i for source i.

        Raises:
            ValueError: If `domains` has another length, or an index out of range.
        """
        source, target = self.features()
        if self.domains is None:
            sources = source.new_ones(source.shape[0], dtype=torch.long)
        else:
            hint = "" if num_sources is None else f" The regularizer has {num_sources=}."
            domains = validation.validate_domain_indices(
                self.domains, source.shape[0], num_sources, hint
            )
            sources = domains.to(source.device, torch.long, non_blocking=True) + 1
        return torch.nn.functional.pad(sources, (0, target.shape[0]))

    def get_host_step(self) -> int:
        """Read the step on the host.

        Returns:
            `host_step`, or else `step`, or else 0.
        """
        return int(self.step or 0) if self.host_step is None else self.host_step

    def compute_ramp(self, ramp_steps: int | None, default_steps: int) -> Tensor | None:
        """Return `functional.ramp` at this step.

        Args:
            ramp_steps: The ramp's length. None means `total_steps`.
            default_steps: Its length if both are None.

        Returns:
            A scalar from 0 to 1, or None if `step` is None.
        """
        if self.step is None:
            return None
        step = self.step if isinstance(self.step, Tensor) else torch.tensor(float(self.step))
        return ramp(step / (ramp_steps or self.total_steps or default_steps))
