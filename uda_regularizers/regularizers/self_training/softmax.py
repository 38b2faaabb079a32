"""The base class of the methods that read the softmax of each sample or position."""

from ...tasks import Task
from ..base import Regularizer


class SoftmaxRegularizer(Regularizer):
    """Supports classification and segmentation, with exclusive classes."""

    tasks = ("multiclass", "segmentation")

    def set_task(self, task: Task) -> None:
        if task.activation != "softmax":
            raise ValueError(
                f"{type(self).__name__} needs exclusive classes, got task={task.name!r} with "
                f"{task.outputs}. Remove regularizers= for the default, which supports them."
            )
