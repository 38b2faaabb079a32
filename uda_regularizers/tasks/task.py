"""The tasks that `attach` distinguishes."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from .. import validation


@dataclass(frozen=True)
class Task:
    """The meaning of the head's outputs.

    Attributes:
        name: The value of `attach(task=...)`.
        outputs: A description of the outputs, for error messages.
        activation: The function from the outputs to predictions.
        keeps_positions: Whether each pixel or token of a dense output is a sample. Such a task's
            labels may depend on the geometry of the input, so the default view preserves it.
    """

    name: str
    outputs: str
    activation: Literal["softmax", "sigmoid", "identity"]
    keeps_positions: bool = False

    def activate(self, outputs: Tensor) -> Tensor:
        """Return the predictions for `(batch_size, output_count)`."""
        if self.activation == "softmax":
            return outputs.softmax(dim=1)
        return outputs.sigmoid() if self.activation == "sigmoid" else outputs


MULTICLASS = Task("multiclass", "scores of exclusive classes", "softmax")
BINARY = Task("binary", "one logit", "sigmoid")
MULTILABEL = Task("multilabel", "independent logits", "sigmoid")
REGRESSION = Task("regression", "real values", "identity", True)
SEGMENTATION = Task("segmentation", "class scores for each position", "softmax", True)
SIGMOID_SEGMENTATION = replace(
    SEGMENTATION, outputs="independent logits for each position", activation="sigmoid"
)

TASKS = {task.name: task for task in (MULTICLASS, BINARY, MULTILABEL, REGRESSION, SEGMENTATION)}


def get_task(name: str) -> Task:
    """Return the task called `name`, or raise a `ValueError` that lists the valid names."""
    return TASKS[validation.validate_choice("task", name, TASKS)]


def validate_output_count(task: Task, count: int) -> None:
    """Raise a `ValueError` if a head with `count` outputs cannot serve `task`."""
    if (task == BINARY and count != 1) or (task == MULTICLASS and count < 2):
        other_name = "multiclass" if task == BINARY else "binary"
        raise ValueError(
            f"Expected {task.outputs} for task={task.name!r}, got a head with {count} outputs. "
            f"Pass task={other_name!r}."
        )
