"""The trainer, run execution, the CUDA graph step and run directories."""
