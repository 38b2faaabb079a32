"""The layer between a user's training loop and the regularizers."""

from .adapter import Adapter
from .attach import attach

__all__ = ["Adapter", "attach"]
