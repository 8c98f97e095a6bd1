"""Modules with Lightning's paths and truestep's contents."""

import functools
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from truestep.compat.table import sources_of
from truestep.version import LIGHTNING_VERSION


class Alias(ModuleType):
    """Fetches each name from truestep when it is asked for. Its submodules need no import."""

    def __init__(self, name: str, sources: list[str]) -> None:
        super().__init__(name, f"truestep's names, as Lightning's `{name}` has them.")
        self.__sources = sources
        # As a package, it has `from ... import` ask the finder for a missing name, and the finder says why.
        self.__path__ = []
        self.__version__ = LIGHTNING_VERSION

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if name == "__all__":
            return [name for name in self.__exported() if not name.startswith("_")]
        if name == "__file__" and self.__sources and ":" not in self.__sources[0]:
            return next(self.__homes())[0].__file__  # `inspect` finds a class's source through it.
        if not name.startswith("__"):
            if sources_of(path) is not None:
                return import_module(path) if sys.modules.get(self.__name__) is self else resolve(path)
            for home, only in self.__homes():
                if (not only or name in only) and hasattr(home, name):
                    return getattr(home, name)
        raise AttributeError(lacks(path))

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__exported()})

    def __homes(self) -> Iterator[tuple[ModuleType, list[str]]]:
        for source in self.__sources:
            path, _, only = source.partition(":")
            yield import_module(f"truestep.{path}".rstrip(".")), only.replace(",", " ").split()

    def __exported(self) -> list[str]:
        return [name for home, only in self.__homes() for name in only or getattr(home, "__all__", vars(home))]


@functools.cache
def resolve(name: str) -> ModuleType:
    """The module that stands for one of Lightning's, such as "lightning.pytorch.callbacks". Nothing is installed."""
    sources = sources_of(name)
    if sources is None:
        raise ModuleNotFoundError(lacks(name))
    return Alias(name, sources)


def lacks(path: str) -> str:
    fabric = " Fabric is not supported: write a LightningModule, with manual optimization for a loop of your own."
    advice = fabric * (path.endswith((".Fabric", ".fabric.fabric", "_fabric.fabric")))
    return f"truestep stands in for Lightning here, and has no `{path}`.{advice}"
