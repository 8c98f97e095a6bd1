"""Turning parts of a config into objects."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from truestep.core.class_paths import build, import_path, saved_class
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
    return build(cls, arguments, {}, "the config", weights_only=False)


def describing_instantiator(key: str, section: Mapping[str, Any], cls: Any) -> Callable[..., Any]:
    """An instantiator under which the object at `key` saves `section` of the config as its hyperparameters."""
    described = dict(section)
    if "class_path" in section:
        key, cls = f"{key}.init_args", pkgutil.resolve_name(import_path(section["class_path"]))
        described = {**section.get("init_args", {}), **section.get("dict_kwargs", {})}
        described["_class_path"] = section["class_path"]

    def instantiate(class_type: Any, /, *args: Any, applied_instantiation_links: Any = None, **kwargs: Any) -> Any:
        if class_type is not cls:
            return class_type(*args, **kwargs)
        # A plain value describes itself, and so is right for an inner module of the same class too.
        arguments = described | {k: v for k, v in kwargs.items() if k not in described or _is_plain(v)}
        for target, value in (applied_instantiation_links or {}).items():
            if target.startswith(f"{key}."):
                *parents, name = target.removeprefix(f"{key}.").split(".")
                holder = arguments
                for parent in parents:
                    holder = holder.setdefault(parent, {})
                holder[name] = value
        with described_as(cls, arguments):
            return cls(*args, **kwargs)

    return instantiate


def _is_plain(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
