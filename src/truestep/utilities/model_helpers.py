"""Questions about the classes that users write."""

import functools
import inspect
from typing import Any

from truestep.utilities.exceptions import InvalidArgument


def is_overridden(method_name: str, instance: object = None, parent: type | None = None) -> bool:
    """Whether the object's method differs from `parent`'s: by default the module, datamodule or callback base's."""
    from truestep import Callback, LightningDataModule, LightningModule

    if not callable(method := getattr(instance, method_name, None)):
        return False
    bases = (LightningModule, LightningDataModule, Callback)
    parent = parent or next((base for base in bases if isinstance(instance, base)), None)
    if parent is None or not hasattr(parent, method_name):
        raise InvalidArgument(f"`parent` is a base class that has `{method_name}`, but for this object is {parent}.")
    return _function_of(method) is not _function_of(getattr(parent, method_name))


def _function_of(method: Any) -> Any:
    method = method.func if isinstance(method, functools.partial) else method
    method = inspect.unwrap(method)
    return getattr(method, "__func__", method)
