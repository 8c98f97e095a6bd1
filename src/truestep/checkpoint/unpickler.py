"""An unpickler that builds tensors and ordinary values, and nothing else unless the file is trusted.

torch's own cannot fill a dict subclass, and is extended only through a list that the whole process shares.
"""

import collections
import enum
import io
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import IO, Any

import torch

from truestep.checkpoint import trust
from truestep.checkpoint.allowed import BARE_TYPES, Refused, StandIn, check_call, modern_name, resolve, vetted_state

_Base: Any = pickle._Unpickler  # The Python implementation, in which each instruction can be checked.


class PickleModule:
    """What torch's loaders take as `pickle_module`."""

    def __init__(self, weights_only: bool | None) -> None:
        self.Unpickler = type("Unpickler", (_Unpickler,), {"weights_only": weights_only})

    def load(self, file: IO[bytes], **options: Any) -> Any:
        return self.Unpickler(file, **options).load()


class _Unpickler(_Base):  # type: ignore[misc]
    weights_only: bool | None

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self._file = file
        # Decided on the very bytes that are about to be unpickled.
        is_own = self.weights_only is None and isinstance(file, io.BytesIO) and trust.is_own(file.getvalue())
        self._trusted = is_own or self.weights_only is False
        self._named: dict[int, Any] = {}
        self._stand_ins: weakref.WeakSet[StandIn] = weakref.WeakSet()
        if not self._trusted:
            self.dispatch = _CHECKED_DISPATCH

    def load(self) -> Any:
        start = self._file.tell()
        try:
            result = super().load()
            self.memo.clear()
            for kept in self._stand_ins:  # With the memo gone, only the result can keep one alive.
                raise Refused(kept.name)
        except Refused as refusal:
            self._file.seek(start)
            names = [".".join(name) for name in trust.names_in(self._file) if resolve(*name) is None]
            raise Refused(", ".join(sorted(names)) or str(refusal)) from None
        return result

    def find_class(self, module: str, name: str) -> Any:
        module, name = modern_name(module, name)
        if self._trusted:
            return super().find_class(module, name)
        found = resolve(module, name)
        if found is None:
            if not self._file.read(1):
                raise EOFError("it ends in the middle of a name")
            raise Refused(f"{module}.{name}")
        if isinstance(found, StandIn):
            self._stand_ins.add(found)
        else:
            self._named[id(found)] = found
        return found

    def checked_reduce(self) -> None:
        function, args = self.stack[-2:]
        self._check_call(function, args)
        self.load_reduce()
        if isinstance(self.stack[-1], StandIn):
            self._stand_ins.add(self.stack[-1])
        elif isinstance(self.stack[-1], enum.EnumType):
            self._named[id(self.stack[-1])] = self.stack[-1]

    def checked_newobj(self) -> None:
        kind, args = self.stack[-2:]
        if isinstance(kind, StandIn):
            raise Refused(kind.name)
        self._check_call(kind, args)
        self.load_newobj()

    def _check_call(self, function: Any, args: Any) -> None:
        known = id(function) in self._named or isinstance(function, StandIn)
        if not known or type(args) is not tuple or (args and any(function is kind for kind in BARE_TYPES)):
            raise Refused(f"a call of {getattr(function, '__name__', type(function).__name__)}")
        check_call(function, args)

    def checked_build(self) -> None:
        """Only new instances take state; classes, functions and enum members are shared with the process."""
        instance, state = self.stack[-2:]
        kind, numpy = type(instance), sys.modules.get("numpy")
        if numpy is not None and isinstance(instance, numpy.dtype):
            # Only the byte order is taken: the rest could declare that the numbers are pointers.
            self.stack[-1] = instance.newbyteorder(state[1]).__reduce__()[2]
        elif numpy is not None and kind is numpy.ndarray and instance.size == 0:
            pass
        elif (id(kind) not in self._named and kind is not torch.Tensor) or isinstance(instance, enum.Enum | type):
            raise Refused(f"a change to an object of type {kind.__name__}")
        else:
            self.stack[-1] = vetted_state(instance, state)
        self.load_build()

    def checked_binpersid(self) -> None:
        if type(self.stack[-1]) is not tuple or self.stack[-1][0] not in ("storage", b"storage"):
            raise Refused("a whole pickled module")
        self.load_binpersid()


def _filling(instruction: bytes, depth: int | None, *kinds: type) -> Callable[[_Unpickler], None]:
    """The instruction, for containers of `kinds` only. Its target is `depth` down the stack, or under the mark."""
    fill = _Base.dispatch[instruction[0]]

    def checked(self: _Unpickler) -> None:
        target = self.metastack[-1][-1] if depth is None else self.stack[-depth]
        if not isinstance(target, kinds):
            raise Refused(f"a change to an object of type {type(target).__name__}")
        fill(self)

    return checked


def _refuse(_: _Unpickler) -> None:
    raise Refused("an object in a pickle form that tensors and ordinary values do not use")


_CHECKS: dict[bytes, Callable[[_Unpickler], None]] = {
    pickle.REDUCE: _Unpickler.checked_reduce,
    pickle.NEWOBJ: _Unpickler.checked_newobj,
    pickle.BUILD: _Unpickler.checked_build,
    pickle.BINPERSID: _Unpickler.checked_binpersid,
    pickle.SETITEM: _filling(pickle.SETITEM, 3, dict),
    pickle.SETITEMS: _filling(pickle.SETITEMS, None, dict),
    pickle.APPEND: _filling(pickle.APPEND, 2, list, collections.deque),
    pickle.APPENDS: _filling(pickle.APPENDS, None, list, collections.deque),
    pickle.ADDITEMS: _filling(pickle.ADDITEMS, None, set),
    **dict.fromkeys(
        (pickle.INST, pickle.OBJ, pickle.NEWOBJ_EX, pickle.PERSID, pickle.EXT1, pickle.EXT2, pickle.EXT4), _refuse
    ),
}
_CHECKED_DISPATCH = _Base.dispatch | {instruction[0]: check for instruction, check in _CHECKS.items()}
