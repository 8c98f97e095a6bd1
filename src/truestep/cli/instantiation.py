"""Turning parts of a config into objects."""

import pkgutil
from collections.abc import Mapping
from typing import Any, TypeVar

from truestep.core.class_paths import build, import_path, is_plain, saved_class
from truestep.core.hyperparameters import described_as

T = TypeVar("T")


def instantiate_class(args: Any, init: Mapping[str, Any]) -> Any:
    """Call the class at `init["class_path"]` with `args` (one, or a tuple) and `init["init_args"]`."""
    cls = pkgutil.resolve_name(import_path(init["class_path"]))
    keywords = {**init.get("init_args", {}), **init.get("dict_kwargs", {})}
    return cls(*(args if isinstance(args, tuple) else (args,)), **keywords)


def instantiate_module(class_type: type[T], config: Mapping[str, Any]) -> T:
    """Build a module from hyperparameters in a config's form. Every class path in them is trusted."""
    cls = saved_class(class_type, config.get("_class_path"), "the config", weights_only=False)
    arguments = {name: value for name, value in config.items() if name not in ("_class_path", "_instantiator")}
    return build(cls, arguments, (), "the config", weights_only=False)


class DescribingInstantiator:
    """Builds the object at `key` so that it saves `section` of the config as its hyperparameters."""

    def __init__(self, key: str, section: Mapping[str, Any], cls: Any) -> None:
        self.prefix, self.cls, self.described = f"{key}.", cls, dict(section)
        if path := section.get("class_path"):
            self.prefix, self.cls = f"{key}.init_args.", pkgutil.resolve_name(import_path(path))
            self.described = {**section.get("init_args", {}), **section.get("dict_kwargs", {}), "_class_path": path}

    def __call__(self, cls: Any, /, *args: Any, applied_instantiation_links: Any = None, **kwargs: Any) -> Any:
        if cls is not self.cls:
            return cls(*args, **kwargs)
        # A plain value describes itself, and so is right for an inner module of the same class too.
        arguments = self.described | {k: v for k, v in kwargs.items() if k not in self.described or is_plain(v)}
        for target, value in (applied_instantiation_links or {}).items():
            if target.startswith(self.prefix):
                *parents, name = target.removeprefix(self.prefix).split(".")
                holder = arguments
                for parent in parents:
                    holder = holder.setdefault(parent, {})
                holder[name] = value
        with described_as(cls, arguments):
            return cls(*args, **kwargs)
