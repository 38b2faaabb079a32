"""Task types, and their inference from the task loss."""

from .inference import OutputGradient
from .task import TASKS, Task, get_task

__all__ = ["TASKS", "OutputGradient", "Task", "get_task"]
