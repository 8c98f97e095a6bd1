"""Putting saved weights into a module, whether or not either side was compiled."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from truestep.utilities.rank_zero import rank_zero_warn

_COMPILED = "_orig_mod"
_SHOWN_KEYS = 10
_SHOWN_LINES = 12


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def _renamed(
    state_dict: Mapping[str, Any], rename_key: Callable[[str], str], rename_module: Callable[[str], str]
) -> dict[str, Any]:
    renamed = OrderedDict((rename_key(key), value) for key, value in state_dict.items())
    # Layers such as BatchNorm read their format's version from here.
    if (versions := getattr(state_dict, "_metadata", None)) is not None:
        vars(renamed)["_metadata"] = OrderedDict((rename_module(name), value) for name, value in versions.items())
    return renamed


def plain_keys(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state without the `_orig_mod.` that `torch.compile` puts in keys; the same object if there is none."""
    return _renamed(state_dict, _plain, _plain) if any(_COMPILED in key for key in state_dict) else state_dict


def _keys_for(module: nn.Module, state_dict: dict[str, Any]) -> dict[str, Any]:
    state_dict = plain_keys(state_dict)
    # A wrapper is listed before the module that it wraps, so the wrapped one wins their common plain name.
    paths = {_plain(name): name for name, _ in module.named_modules(remove_duplicate=False) if _COMPILED in name}

    def rename_key(key: str) -> str:
        owner, _, leaf = key.rpartition(".")
        return f"{paths[owner]}.{leaf}" if owner in paths else key

    return _renamed(state_dict, rename_key, lambda name: paths.get(name, name)) if paths else state_dict


def _some(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _SHOWN_KEYS} more" if len(keys) > _SHOWN_KEYS else ""
    return f"{list(keys[:_SHOWN_KEYS])}{more}"


def load_weights(module: nn.Module, state_dict: dict[str, Any], strict: bool, source: str) -> None:
    """Load `state_dict`, which came from the file `source`.

    Weights that do not fit raise a RuntimeError. Without `strict`, missing and extra keys only warn.
    """
    try:
        result = module.load_state_dict(_keys_for(module, state_dict), strict=strict)
    except RuntimeError as error:
        details = "\n".join(line[:1000] for line in str(error).splitlines()[:_SHOWN_LINES])
        raise RuntimeError(
            f"The weights in {source} do not fit this {type(module).__name__}: the checkpoint is of another model, "
            f"or of one built with other arguments.\n{details}"
        ) from error
    # An overridden load_state_dict often returns nothing.
    if missing := getattr(result, "missing_keys", None):
        rank_zero_warn(
            f"Found keys that are in the model state dict but not in the checkpoint {source}: {_some(missing)}"
        )
    if extra := getattr(result, "unexpected_keys", None):
        rank_zero_warn(
            f"Found keys that are not in the model state dict but in the checkpoint {source}: {_some(extra)}"
        )
