"""Save, restore and isolate torch's default random generators."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._torch_compat import is_proxy_mode_active


def is_capturing_graph(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured on `device`."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def get_random_states(device: torch.device) -> list[Tensor]:
    """Return the state of the CPU's generator, followed by that of `device` if it is another."""
    if device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def set_random_states(device: torch.device, states: list[Tensor]) -> None:
    """Restore the result of `get_random_states`, or its first item alone."""
    torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.get_device_module(device).set_rng_state(states[1], device)


@contextlib.contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the generators on exit."""
    states = get_random_states(device)
    try:
        yield
    finally:
        set_random_states(device, states)


@contextlib.contextmanager
def isolate_random_state(device: torch.device, *stream_key: int) -> Iterator[None]:
    """Draw from a stream that is derived from the CPU's generator and `stream_key`.

    The caller's dropout masks and shuffles are then those of a run without the enclosed code. A
    CUDA graph or a trace cannot record a reseed, so there the default generators advance.
    """
    if is_capturing_graph(device) or is_proxy_mode_active():
        yield
        return
    with preserve_random_state(device):
        seed = hash((torch.randint(2**31, (), device="cpu").item(), *stream_key)) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
