"""Random states as plain data, which `torch.load(weights_only=True)` accepts."""

import ctypes
import random
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

RandomState = dict[str, Any]

_WORDS = struct.Struct("<625I")
_SEARCH_DEPTH = 8
_MOST_OBJECTS_A_LEVEL = 256
_LONGEST_LIST_SEARCHED = 16
_PLAIN = frozenset({type(None), bool, int, float, str})


def capture_random(generators: Mapping[str, Any] | None = None) -> RandomState:
    """The global generators of Python, NumPy and torch on the CPU, and those given."""
    state = {"torch": _state_of(torch.default_generator), "python": _packed(random.getstate())}
    if numpy_random := _numpy_random():
        state["numpy"] = _plain(numpy_random.get_state(legacy=False))
    if generators:
        state["generators"] = {path: _state_of(generator) for path, generator in generators.items()}
    return state


def restore_random(state: RandomState, generators: Mapping[str, Any] | None = None) -> None:
    _set_state(torch.default_generator, state["torch"])
    random.setstate(_unpacked(state["python"]))
    if "numpy" in state and (numpy_random := _numpy_random()):
        numpy_random.set_state(_arrays(state["numpy"]))
    for path, saved in state.get("generators", {}).items():
        if generators and path in generators:
            _set_state(generators[path], saved)


def capture_device_random(device: torch.device) -> bytes | None:
    return None if device.type == "cpu" else _to_bytes(torch.get_device_module(device).get_rng_state(device))


def restore_device_random(state: bytes | None, device: torch.device) -> None:
    if state is not None and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(_to_tensor(state), device)


@contextmanager
def isolated_random(*devices: torch.device) -> Iterator[None]:
    """Give the global generators back as they were."""
    state, device_states = capture_random(), [capture_device_random(device) for device in devices]
    try:
        yield
    finally:
        restore_random(state)
        for device, device_state in zip(devices, device_states, strict=True):
            restore_device_random(device_state, device)


def find_generators(root: Any) -> dict[str, Any]:
    """The generator objects that a loader, its samplers, its dataset or their transforms keep, by attribute path."""
    kinds, found, seen, level = _generator_kinds(), {}, {id(root)}, [("", root)]
    for _ in range(_SEARCH_DEPTH):
        level, parents = [], level
        for parent_path, parent in parents[:_MOST_OBJECTS_A_LEVEL]:
            for name, child in _children(parent):
                if type(child) in _PLAIN or id(child) in seen or isinstance(child, random.SystemRandom):
                    continue
                seen.add(id(child))
                if isinstance(child, kinds):
                    found[f"{parent_path}.{name}"] = child
                else:
                    level.append((f"{parent_path}.{name}", child))
    return found


def module_generators(module: torch.nn.Module) -> dict[str, Any]:
    """The generator objects that a module and its submodules keep as attributes."""
    kinds = _generator_kinds()
    attributes = ((f"{path}.{k}", v) for path, child in module.named_modules() for k, v in vars(child).items())
    return {path: value for path, value in attributes if type(value) in kinds}


def _generator_kinds() -> tuple[type, ...]:
    numpy_random = _numpy_random()
    return (
        torch.Generator,
        random.Random,
        *((numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()),
    )


def _children(parent: Any) -> list[tuple[Any, Any]]:
    if isinstance(parent, list | tuple | dict):
        items = parent.items() if isinstance(parent, dict) else enumerate(parent)
        return list(items) if len(parent) <= _LONGEST_LIST_SEARCHED else []
    if isinstance(parent, type | ModuleType | FunctionType | MethodType | torch.Tensor | torch.nn.Module):
        return []
    return list(getattr(parent, "__dict__", {}).items())


def _numpy_random() -> Any:
    numpy = sys.modules.get("numpy")
    return numpy and numpy.random


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return _to_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return _packed(generator.getstate())
    legacy = hasattr(generator, "get_state")
    return _plain(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_to_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate(_unpacked(state))
    elif hasattr(generator, "set_state"):
        generator.set_state(_arrays(state))
    else:
        generator.bit_generator.state = _arrays(state)


def _packed(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Python's state with its 625 words as bytes, which are far quicker to copy and to load safely."""
    return state[0], _WORDS.pack(*state[1]), state[2]


def _unpacked(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0], _WORDS.unpack(state[1]), state[2]


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if hasattr(state, "tobytes") else state


def _arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _arrays(value) for key, value in state.items()}
    return sys.modules["numpy"].frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else state


def _to_bytes(state: torch.Tensor) -> bytes:
    # Bytes cross from a worker to the trainer in the pipe; a tensor would open shared memory for every batch.
    return ctypes.string_at(state.data_ptr(), state.numel())


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
