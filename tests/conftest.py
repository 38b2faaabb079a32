import os

import pytest
import torch

from tests.helpers import copy_shared_data, create_noise

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so set it before the kernels are imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture
def fixed_noise(monkeypatch):
    """Make the latent noise a function of the mean, so that it is equal in every configuration."""
    monkeypatch.setattr(torch, "randn_like", create_noise)


@pytest.fixture(scope="session")
def real_digits(tmp_path_factory):
    return copy_shared_data(tmp_path_factory.mktemp("real data"))
