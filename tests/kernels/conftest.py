import pytest
import torch

pytest.importorskip("triton", reason="needs Triton")


@pytest.fixture
def device():
    """ "cuda" if available; otherwise "cpu", where Triton's interpreter runs the kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"
