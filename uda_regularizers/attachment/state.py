"""The stored form of an `Adapter`: its migrations, and the checks before one is loaded."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

FORMAT_VERSION = 4
EXTRA_STATE_KEY = "_extra_state"


def migrate_state(stored: Mapping[str, Any], adapter: nn.Module) -> dict[str, Any]:
    """Return `stored` in the current format. A module with `migrate_state` converts its entries."""
    state = {**stored, EXTRA_STATE_KEY: _migrate_extra_state(stored)}
    if stored[EXTRA_STATE_KEY]["format_version"] < FORMAT_VERSION:
        for name, module in adapter.named_modules():
            if callable(migrate := getattr(module, "migrate_state", None)):
                migrate(state, f"{name}.")
    return state


def _migrate_extra_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    extra = stored.get(EXTRA_STATE_KEY)
    if not isinstance(extra, Mapping) or "format_version" not in extra:
        raise ValueError(
            f"Expected a state from uda.state_dict(), got one with the keys {list(stored)[:5]}."
        )
    if extra["format_version"] == 1:
        extra = {**extra, "format_version": 2, "random_stream_count": 0, "optimizer": None}
        extra["target"] = {**extra["target"], "batch_size": None, "is_shuffled": False}
    if extra["format_version"] == 2:
        extra = {
            **extra,
            "format_version": 3,
            "target": {**extra["target"], "offset": 0, "buffer": []},
        }
    if extra["format_version"] == 3:
        extra = {**extra, "format_version": 4, "task": None}
    if extra["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"Expected a state of format version {FORMAT_VERSION} or lower, got version "
            f"{extra['format_version']}. Upgrade uda_regularizers."
        )
    return dict(extra)


def validate_state(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise unless the migrated state `stored` has exactly the keys and shapes of `expected`."""
    extra, expected_extra = stored[EXTRA_STATE_KEY], expected[EXTRA_STATE_KEY]
    names = expected_extra["regularizers"]
    if extra.get("regularizers") != names:
        raise ValueError(
            f"Expected a state of the regularizers {names}, got one of "
            f"{extra.get('regularizers')}. Nothing was loaded."
        )
    tasks = [task["name"] for task in (extra.get("task"), expected_extra["task"]) if task]
    if len(set(tasks)) > 1:
        raise ValueError(
            f"Expected a state of task={tasks[1]!r}, got one of {tasks[0]!r}. Nothing was loaded."
        )
    problems = [f"{key} is missing" for key in expected if key not in stored]
    problems += [f"{key} is missing" for key in expected_extra if key not in extra]
    problems += [f"{key} is unexpected" for key in stored if key not in expected]
    for key, value in expected.items():
        shape = getattr(stored.get(key), "shape", None)
        if isinstance(value, Tensor) and key in stored and shape != value.shape:
            problems.append(f"{key} has shape {shape and tuple(shape)}, not {tuple(value.shape)}")
    if problems:
        raise ValueError(
            f"Expected a state that fits this model and {names}, but {'; '.join(problems)}. "
            "Nothing was loaded."
        )


def copy_compactly(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the tensors of `state` to the CPU. One that is all zeros takes a single element."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        if tensor.any():
            return tensor.detach().to("cpu", copy=True)
        return tensor.new_zeros((), device="cpu").expand(tensor.shape)

    return {
        key: copy_tensor(value) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }
