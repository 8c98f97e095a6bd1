"""Noticing the objects in a checkpoint that need trust, and remembering that this process wrote them."""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import torch

from truestep.checkpoint.allowed import modern_name, resolve, torch_names
from truestep.utilities.rank_zero import rank_zero_warn

Name = tuple[str, str]

# Digests of the pickles that this process saved. The pickle alone decides what code a load runs; the rest of the
# file is the tensors' numbers. Processes of one run may pass these to each other.
own_digests: set[bytes] = set()
_warned: set[Name] = set()


def is_own(pickled: bytes) -> bool:
    return bool(own_digests) and hashlib.sha256(pickled).digest() in own_digests


def note_saved(checkpoint: Any, pickled: bytes, path: str) -> None:
    """If the saved pickle has more than tensors and plain values, trust it from now on, and say so once."""
    unusual = _unusual_names(pickled)
    if unusual:
        own_digests.add(hashlib.sha256(pickled).digest())
    if not (new := unusual - _warned):
        return
    _warned.update(new)
    places = list(_places(checkpoint, new, "", ()))
    listed = ", ".join(places[:8]) + (f" and {len(places) - 8} more" if len(places) > 8 else "")
    if any(resolve(*name) is None for name in unusual):
        effect = "Another process can load it only with `weights_only=False`, which runs code from the file."
    else:
        effect = "truestep loads it as it is, but `torch.load` and Lightning need `weights_only=False`."
    rank_zero_warn(
        f"The checkpoint {path} holds more than tensors and plain values, in {listed}. {effect} To leave a"
        " hyperparameter out, use `save_hyperparameters(ignore=[...])`."
    )


def names_in(file: IO[bytes]) -> set[Name]:
    """The classes and functions that a pickle names, as far as it can be read. None is imported or called."""
    names: set[Name] = set()

    class Inert:
        def __new__(cls, *_: Any, **__: Any) -> Any:
            return cls  # The result of a call can be called, filled and built in its turn.

        __setstate__ = append = extend = add = staticmethod(lambda *_: None)

    class Fillable(type):
        def __setitem__(cls, key: Any, value: Any) -> None: ...

    inert = Fillable("Inert", (Inert,), {})

    class Scanner(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            names.add(modern_name(module, name))
            return inert

        def persistent_load(self, _: Any) -> None: ...

    with suppress(Exception):
        Scanner(file).load()
    return names


def _unusual_names(pickled: bytes) -> set[Name]:
    plain = torch_names()
    return {name for name in names_in(io.BytesIO(pickled)) if ".".join(name) not in plain}


class _WithoutStorages(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        return 0 if torch.is_storage(obj) else None


def _places(value: Any, names: set[Name], place: str, parents: tuple[int, ...]) -> Iterator[str]:
    """The innermost entries of dicts and lists that use one of `names`, each with its type."""
    buffer = io.BytesIO()
    _WithoutStorages(buffer, protocol=2).dump(value)
    if id(value) in parents or not names & _unusual_names(buffer.getvalue()):
        return
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) in (list, tuple) else ()
    inner = [
        found
        for key, item in items
        for found in _places(item, names, f"{place}[{key!r}]" if parents else str(key), (*parents, id(value)))
    ]
    yield from inner or [f"{place or 'the checkpoint itself'} ({type(value).__name__})"]
