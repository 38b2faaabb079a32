"""Helpers used by several test packages."""

import gzip
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().double().reshape(-1).cpu() for tensor in tensors])


def measure_error(actual, expected):
    """Return the relative L2 error of a tensor or a sequence of tensors; infinity for NaN."""
    actual, expected = (
        flatten_tensors([x] if torch.is_tensor(x) else x) for x in (actual, expected)
    )
    ratio = (actual - expected).norm() / expected.norm().clamp_min(1e-300)
    return ratio.nan_to_num(nan=torch.inf, posinf=torch.inf).item()


def measure_cosine(first, second):
    return torch.cosine_similarity(
        flatten_tensors(first), flatten_tensors(second), dim=0, eps=1e-30
    ).item()


def get_gradients(module):
    return [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in module.parameters()]


def create_gaussians(n, m, d, scale=1.0, dtype=torch.float64):
    """Return `z` (n, d), `mean` (m, d) and `std` (m, d); `z[i]` is drawn from component i % m."""
    mean = torch.randn(m, d, dtype=torch.float64)
    std = scale * (0.5 + torch.rand(m, d, dtype=torch.float64))
    component_indices = torch.arange(n) % m
    z = mean[component_indices] + std[component_indices] * torch.randn(n, d, dtype=torch.float64)
    return [tensor.to(dtype) for tensor in (z, mean, std)]


def compute_derivatives(function, inputs):
    """Return the value, a VJP with a random upstream gradient, and a random VJP of that VJP."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    generator = torch.Generator().manual_seed(1)

    def sample_like(template):
        # Round to bfloat16, so that every dtype represents the same values.
        return torch.randn(template.shape, generator=generator).bfloat16().to(template)

    value = function(*inputs)
    upstream = sample_like(value).requires_grad_()
    first_order = torch.autograd.grad(value, inputs, upstream, create_graph=True)
    second_order = torch.autograd.grad(
        first_order, [*inputs, upstream], [sample_like(gradient) for gradient in first_order]
    )
    return [value], first_order, second_order


def create_noise(mean):
    return (3 * mean.detach()).sin()


def run_distributed(module, *arguments):
    """Run `module` on two CPU ranks over loopback, and return its standard output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={port}", "-m", module, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=400)


SHARED_DATA = Path(os.environ.get("UDA_DATA", ROOT.parent / "shared" / "data"))


def copy_shared_data(directory):
    """Copy MNIST and USPS, which are not in the repository, to the writable `directory`."""
    if not (SHARED_DATA / "MNIST" / "raw").is_dir():
        pytest.skip("needs MNIST and USPS: set UDA_DATA to a directory with MNIST/raw/*.gz, usps*")
    (directory / "MNIST" / "raw").mkdir(parents=True)
    for path in SHARED_DATA.glob("MNIST/raw/*.gz"):
        (directory / "MNIST" / "raw" / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    for path in SHARED_DATA.glob("usps*.bz2"):
        shutil.copyfile(path, directory / path.name)
    return directory
