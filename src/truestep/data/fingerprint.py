"""Telling whether a replayed batch is the one that was trained on."""

import ctypes
import zlib
from itertools import islice
from typing import Any

from torch import Tensor, strided

from truestep.runtime.containers import leaves

_MOST_LEAVES = 16

Witness = list[tuple[Any, int]]


def witness(batch: Any) -> Witness:
    """Hold on to a batch's first leaves. That is cheap; hashing them waits until a checkpoint needs it."""
    return [(leaf, _version(leaf)) for leaf in islice(leaves(batch), _MOST_LEAVES)]


def fingerprint(held: Witness) -> list[int | None]:
    """A checksum of each leaf, or None for one that has no plain content or that the step changed in place."""
    return [_checksum(leaf) if _version(leaf) == version else None for leaf, version in held]


def matches(saved: list[int | None], held: Witness) -> bool:
    found = fingerprint(held)
    return len(saved) == len(found) and all(old in (None, new) for old, new in zip(saved, found, strict=True))


def _version(leaf: Any) -> int:
    return leaf._version if isinstance(leaf, Tensor) and not leaf.is_inference() else 0


def _checksum(leaf: Any) -> int | None:
    if type(leaf) is Tensor and leaf.layout == strided and not (leaf.is_nested or leaf.is_meta):
        dense = leaf.detach().cpu().contiguous()
        return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    if hasattr(leaf, "__array_interface__") and leaf.__array_interface__["typestr"] != "|O":
        return zlib.crc32(leaf.tobytes())
    return zlib.crc32(ascii(leaf).encode()) if isinstance(leaf, int | float | str | bytes) else None
