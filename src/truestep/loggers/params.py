"""Hyperparameters as the flat table that dashboards show."""

import dataclasses
from argparse import Namespace
from collections.abc import Mapping
from typing import Any


def flatten(params: Mapping[Any, Any], separator: str = "/", prefix: str = "") -> dict[str, Any]:
    """One entry for each value within nested dicts, namespaces, dataclasses and lists of dicts."""
    flat = {}
    for key, value in params.items():
        if isinstance(value, Namespace):
            value = vars(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat.update(flatten(value, separator, f"{prefix}{key}{separator}"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def primitive(value: Any) -> bool | int | float | str:
    """A number where the value is one, else its text."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return value if type(value) in (bool, int, float) else str(value)
