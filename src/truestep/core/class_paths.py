"""Building objects from the class paths in a config or a checkpoint, through jsonargparse."""

import copy
import importlib
import pkgutil
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import torch

from truestep.checkpoint.allowed import already_imported
from truestep.core.hyperparameters import described_as
from truestep.utilities.exceptions import InvalidArgument

T = TypeVar("T")

NEEDS_JSONARGPARSE = "LightningCLI and its checkpoints need jsonargparse: pip install 'jsonargparse[signatures]'"
_LIGHTNING = re.compile(r"(lightning(\.pytorch|\.fabric)?|pytorch_lightning|lightning_fabric)\.(?=\w)")
_TORCH_PARTS = ("torch.nn.modules.", "torch.optim.")
_TORCH_FUNCTIONS = ("torch.nn.functional", "torch._C._nn")

# What this process's own code, command line and configs have named, which a checkpoint may therefore name too.
_named_here: dict[str, Any] = {}
# For the checkpoint being read, if any, the names that it has been refused.
_refusals: list[list[str]] = []


def import_path(path: str) -> str:
    """The path itself, or for one into Lightning the path of truestep's object of that name."""
    if not (prefix := _LIGHTNING.match(path)):
        return path
    *modules, name = ["truestep", *path[prefix.end() :].split(".")]
    for depth in range(len(modules), 0, -1):  # Our files are named otherwise, but the packages export the same.
        with suppress(ImportError, AttributeError, ValueError):
            pkgutil.resolve_name(candidate := ".".join([*modules[:depth], name]))
            return candidate
    raise ImportError(f"truestep has no counterpart of {path}")


def is_plain(value: Any) -> bool:
    """Whether a config would spell the value as it is."""
    if type(value) in (list, dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)


def _is_harmless(found: Any) -> bool:
    home = str(getattr(found, "__module__", ""))
    is_torchs = home.startswith(_TORCH_PARTS) if isinstance(found, type) else home in _TORCH_FUNCTIONS
    vouched = any(found is each for each in (*_named_here.values(), *torch.serialization.get_safe_globals()))
    return is_torchs or (vouched and found is not None) or isinstance(found, torch.dtype)


def import_object(path: Any, **options: Any) -> Any:
    """Stands in for jsonargparse's function of this name, through which it reaches every class and function."""
    if isinstance(path, str) and all(part.isidentifier() for part in path.split(".")) and "." in path:
        path = import_path(path)
        if _refusals and path not in _named_here and not _is_harmless(already_imported(path)):
            _refusals[-1].append(path)
            raise ImportError(f"{path} is not trusted")
    found = importlib.import_module("jsonargparse._util").import_object(path, **options)
    _named_here[path] = found
    return found


@contextmanager
def our_imports() -> Iterator[None]:
    """Have jsonargparse import through `import_object`. It has no public hook for that."""
    with (
        mock.patch("jsonargparse._typehints.import_object", import_object),
        mock.patch("jsonargparse._actions.import_object", import_object),
    ):
        yield


@contextmanager
def distrusting(source: str, weights_only: bool | None) -> Iterator[None]:
    """Within the block nothing new is imported, and only harmless names are found, unless `weights_only` is False."""
    if weights_only is False:
        yield
        return
    _refusals.append([])
    try:
        yield
    finally:
        # Also when the parser went on to read the name as another type, which is not what was saved.
        if refused := sorted(set(_refusals.pop())):
            raise InvalidArgument(
                f"{source} names {', '.join(refused)}, and building that would run code of the file's choosing. If "
                "you trust the file, give `weights_only=False`. Or import the class and pass it to "
                "`torch.serialization.add_safe_globals`, or give the argument to load_from_checkpoint() by keyword."
            ) from None


def saved_class(cls: type[T], path: str | None, source: str, weights_only: bool | None) -> type[T]:
    """The subclass of `cls` that the checkpoint was trained as, if there is one, or else `cls`."""
    if not path or str(path).rpartition(".")[2] in [base.__name__ for base in cls.__mro__]:
        return cls
    with distrusting(source, weights_only):
        found = import_object(path)
    return found if isinstance(found, type) and issubclass(found, cls) else cls


def build(
    cls: type[T], arguments: Mapping[str, Any], given: Collection[str], source: str, weights_only: bool | None
) -> T:
    """Call `cls` with what the arguments stand for under its annotations. `given` names those from the caller."""
    try:
        import jsonargparse
    except ModuleNotFoundError:
        raise ModuleNotFoundError(NEEDS_JSONARGPARSE) from None
    ready = {name: value for name, value in arguments.items() if name in given and not is_plain(value)}
    parser: Any = jsonargparse.ArgumentParser(exit_on_error=False)
    with our_imports():
        names = parser.add_class_arguments(cls, fail_untyped=False, instantiate=False, skip=set(ready))
        known = {name.partition(".")[0] for name in names}
        described = {name: value for name, value in arguments.items() if name in known}
        with suppress(jsonargparse.ArgumentError):  # What the defaults and the caller name is the program's own choice.
            parser.parse_object({name: value for name, value in described.items() if name in given})
        try:
            with distrusting(source, weights_only):
                config = parser.parse_object(copy.deepcopy(described))
                objects = (getattr(parser, "instantiate", None) or parser.instantiate_classes)(config)
        except jsonargparse.ArgumentError as error:
            raise InvalidArgument(f"The hyperparameters in {source} do not suit {cls.__name__}: {error}") from None
    with described_as(cls, arguments):
        return cls(**{**arguments, **{name: objects[name] for name in described}})
