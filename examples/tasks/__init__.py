"""One short example for each kind of task, all trained by the same loop."""
