"""The names that a checkpoint may use without being trusted, and what each stands for."""

import _compat_pickle
import argparse
import collections
import datetime
import decimal
import enum
import fractions
import functools
import importlib.util
import os
import pathlib
import pickle
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import _weights_only_unpickler

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_lite")
_NUMPY_DTYPE = re.compile(r"[biufcSU]\d+")

# Allowed as values, such as a defaultdict's factory. Given arguments, some of them would import a codec.
BARE_TYPES = (bool, int, float, str, bytes, list, tuple, dict)
_ORDINARY: dict[str, Any] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        sys.modules["builtins"]: "bool int float str bytes list tuple dict range slice frozenset Ellipsis",
        argparse: "Namespace",
        collections: "defaultdict deque",
        datetime: "date time datetime timedelta timezone",
        decimal: "Decimal",
        fractions: "Fraction",
        functools: "partial",
        pathlib: "Path PurePath PurePosixPath PureWindowsPath",
        types: "SimpleNamespace",
        typing: "Any Dict List Tuple",
    }.items()
    for name in names.split()
}
# A path of the other operating system can be named here, but not opened.
_ORDINARY["pathlib.PosixPath"] = pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath
_ORDINARY["pathlib.WindowsPath"] = pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath

_ORDINARY["hydra._internal.target_policy._DeferredTarget"] = functools.partial  # What `_partial_: true` gives.
_OMEGACONF = re.compile(
    r"omegaconf\.(base\.(Container)?Metadata|(dict|list|tuple)config\.(Dict|List|Tuple)Config|nodes\.[A-Z][a-z]+Node)"
)
_OMEGACONF_STATE = {"_metadata", "_parent", "_flags_cache", "_content", "_val", "enum_type", "fields"}
_REFERENCE = re.compile(r"\$\{[^${}:]*\}")


class Refused(pickle.UnpicklingError):
    """The pickle asks for something that only a trusted file may do."""


class StandIn:
    """Takes the place of something that is safe only in the way that pickle itself uses it.

    A file that keeps one as a value is refused.
    """

    def __init__(self, name: str, call: Callable[..., Any] | None = None, holder: type | None = None) -> None:
        self.name, self.call, self.holder = name, call, holder

    def __call__(self, *args: Any) -> Any:
        if self.call is None:
            raise Refused(self.name)
        return self.call(*args)


def modern_name(module: str, name: str) -> tuple[str, str]:
    """Undo pickle's Python 2 spellings, and map Lightning's AttributeDict to ours."""
    if name == "AttributeDict" and module.partition(".")[0] in _LIGHTNING:
        return "truestep.utilities.parsing", name
    if module == "pathlib._local":  # Python 3.13 alone
        return "pathlib", name
    return _compat_pickle.NAME_MAPPING.get((module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name))


def torch_names() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` accepts, with the additions made through `add_safe_globals`."""
    return {**_weights_only_unpickler._get_user_allowed_globals(), **_weights_only_unpickler._get_allowed_globals()}


def resolve(module: str, name: str) -> Any:
    """The harmless object that a name stands for, or None. Nothing is imported for it but OmegaConf."""
    full_name = f"{module}.{name}"
    if full_name in _GUARDED:
        return StandIn(full_name, _GUARDED[full_name])
    if full_name in _ORDINARY:
        return _ORDINARY[full_name]
    if full_name == "truestep.utilities.parsing.AttributeDict":
        from truestep.utilities.parsing import AttributeDict

        return AttributeDict
    if module in ("torch.sparse", "torch.cuda.sparse", *_weights_only_unpickler._blocklisted_modules):
        return None  # The sparse constructors do not check their indices; saved tensors do not use them.
    if (known := torch_names().get(full_name)) is not None:
        return known
    if _OMEGACONF.fullmatch(full_name) and importlib.util.find_spec("omegaconf"):
        importlib.import_module("omegaconf")
        return already_imported(full_name)
    found = _attribute(sys.modules.get(module), name)
    if _is_optimizer_class(found):
        return found
    return _resolve_numpy(full_name, found) if module.partition(".")[0] == "numpy" else _resolve_enum(full_name, found)


def already_imported(path: str) -> Any:
    """The object at a dotted path, if reaching it takes no import, or None."""
    module, _, name = path.rpartition(".")
    return _attribute(sys.modules.get(module), name)


def _attribute(found: Any, name: str) -> Any:
    # vars(), because a module's __getattr__ may import.
    for part in name.split("."):
        found = vars(found).get(part) if issubclass(type(found), types.ModuleType | type) else None
    return found


def _is_optimizer_class(found: Any) -> bool:
    kinds = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return isinstance(found, type) and issubclass(found, kinds) and found.__module__.startswith("torch.optim.")


def _is_omegaconf_class(found: Any) -> bool:
    return isinstance(found, type) and found.__module__.startswith("omegaconf.")


def check_call(function: Any, args: tuple[Any, ...]) -> None:
    """Refuse a call of a name that is allowed only as a value, or only as an empty object that is to take state."""
    if function is functools.partial and len(args) == 1 and _is_optimizer_class(args[0]):
        return
    is_value = (
        function is functools.partial
        or _is_optimizer_class(function)
        or getattr(function, "__module__", "") == "typing"
    )
    if is_value or (args and _is_omegaconf_class(function)):
        raise Refused(f"a call of {function.__name__}")


def vetted_state(instance: Any, state: Any) -> Any:
    """The state that a new instance may take."""
    if isinstance(instance, functools.partial):
        return instance.func, state[1], state[2], None
    if not (_is_omegaconf_class(type(instance)) and hasattr(type(instance), "_value")):
        return state
    if type(state) is not dict or not state.keys() <= _OMEGACONF_STATE:
        raise Refused(f"an unknown form of {type(instance).__name__}")
    return {key: _without_resolvers(value) if isinstance(value, str) else value for key, value in state.items()}


def _without_resolvers(text: str) -> str:
    """Reading `${name:...}` would call a function, so it is made to raise. Most such values are never read."""
    rest = re.sub(r"\\\\|\\\$", "_", text)  # An escaped `${` is only text.
    for _ in range(8):  # References within references.
        rest = _REFERENCE.sub("", rest)
    return "${resolvers_in_a_checkpoint_need_weights_only_False:}" if "${" in rest else text


def _resolve_enum(name: str, found: Any) -> Any:
    if issubclass(type(found), enum.EnumType):
        return found if found.__members__ else None  # Calling an empty enum would create a class.
    if issubclass(type(found), type) and any(issubclass(type(each), enum.EnumType) for each in vars(found).values()):
        return StandIn(name, holder=found)  # An enum inside a class is pickled as getattr(that class, name).
    return None


def _resolve_numpy(name: str, found: Any) -> Any:
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is installed.
    if numpy is None:
        return None
    if isinstance(found, type) and issubclass(found, numpy.number | numpy.bool_):
        return found

    def dtype(code: str, *_: Any) -> Any:
        if not _NUMPY_DTYPE.fullmatch(code):
            raise Refused(f"NumPy values of dtype {code!r}")
        return numpy.dtype(code, False, True)

    calls: dict[str, Callable[..., Any] | None] = {
        "numpy.dtype": dtype,
        "numpy.ndarray": None,
        "numpy.core.multiarray._reconstruct": lambda *_: numpy.empty(0),
        "numpy.core.multiarray.scalar": numpy.float64().__reduce__()[0],
    }
    spelling = name.replace("._core.", ".core.")
    return StandIn(name, calls[spelling]) if spelling in calls else None


def _enum_attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, enum.EnumType) and name in owner.__members__:
        return owner.__members__[name]
    if isinstance(owner, StandIn) and owner.holder is not None:
        found = _resolve_enum(f"{owner.name}.{name}", vars(owner.holder).get(name))
        if found is not None:
            return found
    raise Refused(f"the attribute {name!r} of an object")


def _type_hint(generic: Any, parts: Any) -> Any:
    """OmegaConf records a type such as `Tuple[Any, ...]` with each container."""
    known = (Any, ..., *BARE_TYPES)
    is_generic = any(generic is _ORDINARY[f"typing.{name}"] for name in ("Dict", "List", "Tuple"))
    if not (is_generic and all(part in known for part in (parts if type(parts) is tuple else (parts,)))):
        raise Refused("an item of an object")
    return generic[parts]


def _encode(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise Refused(f"the codec {encoding!r}")
    return text.encode("latin1")


def _rebuild_from_type(rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
    """torch's function sets attributes on whatever `rebuild` returns, so that has to be a new tensor."""
    is_torchs = isinstance(rebuild, types.FunctionType) and rebuild.__module__.startswith("torch.")
    if not (is_torchs and isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise Refused("a tensor that is rebuilt from something else")
    return torch._tensor._rebuild_from_type_v2(rebuild, kind, args, state)


_GUARDED: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _enum_attribute,
    "_operator.getitem": _type_hint,
    "_codecs.encode": _encode,
    "torch._tensor._rebuild_from_type_v2": _rebuild_from_type,
}
