"""Reading a constructor's arguments, and finding a setting wherever a module keeps it."""

import inspect
import os
import pickle
from collections.abc import MutableMapping
from types import FrameType
from typing import Any

from truestep.utilities.exceptions import InvalidArgument


class AttributeDict(dict[Any, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{key}'") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __repr__(self) -> str:
        labels = {key: f'"{key}":' for key in sorted(self, key=str)}
        width = max(map(len, labels.values()), default=0)
        return "\n".join(f"{label:{width}} {self[key]}" for key, label in labels.items())


def is_picklable(obj: object) -> bool:
    """Whether `pickle` can write the object."""
    with open(os.devnull, "wb") as nowhere:
        try:
            pickle.dump(obj, nowhere)
        except Exception:  # A __reduce__ may raise anything.
            return False
    return True


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The present values of the named and `**` arguments of the constructor that runs in `frame`.

    Empty when the frame is not a constructor's.
    """
    if frame.f_code.co_name != "__init__":
        return {}
    names, _, keywords, values = inspect.getargvalues(frame)
    if deleted := [name for name in names[1:] if name not in values]:
        raise InvalidArgument(
            f"{frame.f_code.co_qualname} deleted its arguments {deleted}, so they cannot be recorded. "
            "Delete them after the call to save_hyperparameters()."
        )
    return {**{name: values[name] for name in names[1:]}, **values.get(keywords or "", {})}


def _owners(model: Any) -> tuple[Any, Any]:
    return model, getattr(getattr(model, "_trainer", None), "datamodule", None)


def _holders(model: Any, attribute: str) -> list[Any]:
    """Everything that has the attribute, the one that takes precedence last."""
    holders = []
    for owner in _owners(model):
        if owner is not None and hasattr(owner, attribute):
            holders.append(owner)
        if attribute in (hparams := getattr(owner, "hparams", ())):
            holders.append(hparams)
    return holders


def _required_holders(model: Any, attribute: str) -> list[Any]:
    if holders := _holders(model, attribute):
        return holders
    raise AttributeError(f"{attribute!r} is not an attribute or a hyperparameter of the module or of its datamodule.")


def lightning_hasattr(model: Any, attribute: str) -> bool:
    """Whether the module, its trainer's datamodule or the `hparams` of either has the attribute."""
    return bool(_holders(model, attribute))


def lightning_getattr(model: Any, attribute: str) -> Any:
    """Read the attribute. The datamodule comes before the module, and `hparams` before a plain attribute."""
    holder = _required_holders(model, attribute)[-1]
    return holder[attribute] if isinstance(holder, MutableMapping) else getattr(holder, attribute)


def lightning_setattr(model: Any, attribute: str, value: Any) -> None:
    """Set the attribute everywhere that it exists: the module, its trainer's datamodule and their `hparams`."""
    for holder in _required_holders(model, attribute):
        if isinstance(holder, MutableMapping):
            holder[attribute] = value
        else:
            setattr(holder, attribute, value)
    for owner in _owners(model):
        # For the loggers. `hparams_initial` stays, since a restart knows its earlier run by it.
        if attribute in getattr(owner, "_hparams_initial", ()):
            owner._hparams_tuned = {**getattr(owner, "_hparams_tuned", {}), attribute: value}
