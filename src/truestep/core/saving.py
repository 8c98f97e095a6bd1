"""Building a module or a datamodule again from a checkpoint."""

import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import IO, Any, TypeVar, cast

import torch

from truestep.checkpoint import storage
from truestep.checkpoint.weights import load_weights
from truestep.core.hparams_files import (
    load_hparams_from_tags_csv,
    load_hparams_from_yaml,
    read_hparams_file,
    save_hparams_to_tags_csv,
    save_hparams_to_yaml,
)
from truestep.core.hyperparameters import HyperparametersMixin, as_literal, detached
from truestep.utilities.cloud_io import PathLike, get_filesystem
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.parsing import AttributeDict
from truestep.utilities.rank_zero import rank_zero_warn

__all__ = [
    "get_filesystem",
    "load_from_checkpoint",
    "load_hparams_from_tags_csv",
    "load_hparams_from_yaml",
    "save_hparams_to_tags_csv",
    "save_hparams_to_yaml",
]

T = TypeVar("T", bound=HyperparametersMixin)

_OLD_HPARAMS_KEYS = ("hparams", "module_arguments")


def load_from_checkpoint(
    cls: type[T],
    checkpoint_path: PathLike | IO[bytes],
    /,
    map_location: Any = None,
    hparams_file: PathLike | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **kwargs: Any,
) -> T:
    """Build `cls` from the saved hyperparameters, which `hparams_file` replaces and `kwargs` override, and load it."""
    is_path = isinstance(checkpoint_path, str | os.PathLike)
    source = str(checkpoint_path if is_path else getattr(checkpoint_path, "name", "the checkpoint"))
    location = _saved_device_or_cpu if map_location is None else map_location
    checkpoint = storage.load(checkpoint_path, map_location=location, weights_only=weights_only)
    is_module = issubclass(cls, torch.nn.Module)
    if is_module and "state_dict" not in checkpoint:
        raise InvalidArgument(
            f"{source} is not a Trainer's checkpoint: it has no 'state_dict' entry. "
            "If it holds bare weights, build the model and call `model.load_state_dict(torch.load(path))`."
        )

    hparams: dict[str, Any] = {}
    for key in (*(_OLD_HPARAMS_KEYS if is_module else ()), cls.CHECKPOINT_HYPER_PARAMS_KEY):
        saved = checkpoint.get(key) or {}
        hparams |= {k: detached(v) for k, v in (vars(saved) if isinstance(saved, Namespace) else saved).items()}
    if hparams_file is not None:
        hparams = read_hparams_file(hparams_file, saved=hparams, skip=kwargs)
    hparams.update(kwargs)
    checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = hparams

    typed = list(kwargs if hparams_file is None else hparams)
    if "_instantiator" in hparams:
        from truestep.core import class_paths

        cls = class_paths.saved_class(cls, hparams.get("_class_path"), source, weights_only)
        built = class_paths.build(cls, _arguments(cls, checkpoint, kwargs, source, typed), kwargs, source, weights_only)
    else:
        built = cls(**_arguments(cls, checkpoint, kwargs, source, typed))
    if is_module:
        _restore_module(built, checkpoint, strict, source)
    elif cls.__qualname__ in checkpoint:
        cast(Any, built).load_state_dict(checkpoint[cls.__qualname__])
    return built


def _saved_device_or_cpu(data: torch.UntypedStorage, location: str) -> Any:
    try:
        return torch.serialization.default_restore_location(data, location)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # This machine has no such device.
        return data


def _arguments(
    cls: type[HyperparametersMixin],
    checkpoint: Mapping[str, Any],
    overrides: Mapping[str, Any],
    source: str,
    typed: list[str],
) -> dict[str, Any]:
    """What to call the constructor with. `typed` names the values that came from the user, not the checkpoint."""
    hparams = dict(checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY])
    hparams.pop("_class_path", None)
    hparams.pop("_instantiator", None)
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    arguments = hparams
    config_name = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    if config_name in named:
        # The constructor takes all of its hyperparameters as one object.
        omegaconf = sys.modules.get("omegaconf")
        config_type: Any = AttributeDict
        if omegaconf and checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE) is omegaconf.DictConfig:
            config_type = omegaconf.DictConfig
            hparams = {name: value if name in typed else as_literal(value) for name, value in hparams.items()}
        arguments = {config_name: config_type(hparams), **overrides}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        arguments = {name: value for name, value in arguments.items() if name in named}
        if config_name not in named and (unused := [name for name in overrides if name not in named]):
            rank_zero_warn(f"{cls.__name__} takes {list(named)}, so load_from_checkpoint() cannot give it {unused}.")
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in arguments]:
        raise InvalidArgument(
            f"{cls.__name__} needs the arguments {missing}, and {source} holds only {list(hparams)}. Give them to "
            "load_from_checkpoint() by keyword. They are saved when __init__ calls self.save_hyperparameters()."
        )
    return arguments


def _restore_module(module: Any, checkpoint: dict[str, Any], strict: bool | None, source: str) -> None:
    chosen = getattr(module, "_strict_loading", None)
    if None not in (strict, chosen) and strict != chosen:
        raise InvalidArgument(
            f"You set `.load_from_checkpoint(..., strict={strict})` which is in conflict with "
            f"`{type(module).__name__}.strict_loading={chosen}`. Set only one of them."
        )
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    load_weights(module, state, module.strict_loading if strict is None else strict, source)
    if not state:
        rank_zero_warn(f"The state dict in {source!r} contains no parameters.")
    first = next((value for value in state.values() if isinstance(value, torch.Tensor)), None)
    if first is not None:
        module.to(first.device)


class class_only(classmethod):  # type: ignore[type-arg]
    """A classmethod that refuses an instance, whose caller would think that the instance had been changed."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> None:
            call = f"{type(instance).__name__}.{self.__func__.__name__}"
            raise TypeError(
                f"`{call}` returns a new object and cannot be called on an instance: use `x = {call}(...)`."
            )

        # Scripting reads every attribute of the instance, and must find an ordinary method.
        plain = instance is None or getattr(instance, "_jit_is_scripting", False)
        return super().__get__(instance, owner) if plain else refuse
