"""Recording the arguments that a module was built with."""

import copy
import dataclasses
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar

import torch

from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.parsing import AttributeDict, get_init_args, is_picklable
from truestep.utilities.rank_zero import rank_zero_warn

# Marks hyperparameters that are in a config's form. The name is for Lightning's loader; ours never imports it.
_INSTANTIATOR = {"_instantiator": "lightning.pytorch.cli.instantiate_module"}
_described: ContextVar[tuple[type | None, Mapping[str, Any]]] = ContextVar("described", default=(None, {}))


@contextmanager
def described_as(cls: type, arguments: Mapping[str, Any]) -> Iterator[None]:
    """A `cls` built in the block saves these, as a config spells them, in place of the objects that it was given."""
    token = _described.set((cls, arguments))
    try:
        yield
    finally:
        _described.reset(token)


def is_omegaconf(value: object) -> bool:
    """Whether the value is an OmegaConf container, which it can only be once the program has imported OmegaConf."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


class HyperparametersMixin:
    """Gives a class `save_hyperparameters()` and `hparams`."""

    __jit_unused_properties__: ClassVar[list[str]] = ["hparams", "hparams_initial"]

    CHECKPOINT_HYPER_PARAMS_KEY: ClassVar[str]
    CHECKPOINT_HYPER_PARAMS_NAME: ClassVar[str]
    CHECKPOINT_HYPER_PARAMS_TYPE: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self._log_hyperparams = False

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Record the constructor's arguments in `hparams`, from where they reach checkpoints and loggers.

        Args:
            args: Nothing for every argument, the names of some, or one dict, Namespace or OmegaConf config.
            ignore: Names to leave out.
            frame: The constructor's frame, if not the caller's.
            logger: Whether the loggers get them.
        """
        self._log_hyperparams = logger
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        arguments = _constructor_arguments(self, frame or sys._getframe(1))
        names = [arg for arg in args if isinstance(arg, str)]
        configs = [arg for arg in args if not isinstance(arg, str)]
        if len(configs) > 1:
            raise InvalidArgument(f"save_hyperparameters() takes one config, but received {len(configs)}. Merge them.")
        if configs:
            if names:
                rank_zero_warn(f"save_hyperparameters() saves only the config that it was given, and not {names}.")
            if configs[0] is None:
                return
            self._set_hparams(configs[0])
            self._hparams_name = _name_of(configs[0], arguments)
        else:
            cls, described = _described.get()
            if type(self) is cls:
                marks = {**_INSTANTIATOR, **{key: described[key] for key in described.keys() & {"_class_path"}}}
                arguments = {**(arguments if names else {}), **described, **marks}
                names = names and [*names, *marks]
            if unknown := [name for name in names if name not in arguments]:
                raise InvalidArgument(
                    f"save_hyperparameters() received {unknown}, "
                    f"but the arguments of {type(self).__name__} are {list(arguments)}."
                )
            self._set_hparams({name: arguments[name] for name in names or arguments})
            self._hparams_name = "kwargs" if arguments else None
        self.remove_ignored_hparams(ignored)
        self._hparams_initial = _snapshot(self._hparams)
        for name, value in arguments.items():
            if isinstance(value, torch.nn.Module) and name in self._hparams:
                rank_zero_warn(
                    f"Attribute {name!r} is an instance of `nn.Module`, so checkpoints would hold it twice and not "
                    f"load safely. Leave it out with `self.save_hyperparameters(ignore=[{name!r}])`."
                )

    def remove_ignored_hparams(self, ignore_list: list[str]) -> None:
        """Remove these names from `hparams`."""
        self._hparams = _without(self.hparams, ignore_list)

    @property
    def hparams(self) -> Any:
        """The saved hyperparameters, by key or attribute. Changes reach later checkpoints."""
        if not hasattr(self, "_hparams"):
            self._hparams = AttributeDict()
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        """A copy of the hyperparameters as they were saved."""
        return _snapshot(getattr(self, "_hparams_initial", AttributeDict()))

    def _set_hparams(self, hp: MutableMapping[str, Any] | Namespace) -> None:
        config = vars(hp) if isinstance(hp, Namespace) else hp
        if not isinstance(config, MutableMapping):
            raise InvalidArgument(
                "save_hyperparameters() takes names of arguments, or one dict, Namespace or OmegaConf config, "
                f"but received a {type(hp).__name__}."
            )
        if isinstance(config, dict) and isinstance(self.hparams, dict):
            self.hparams.update(config)
        else:
            self._hparams = AttributeDict(config) if isinstance(config, dict) else config

    def _hyperparameter_entries(self) -> dict[str, Any]:
        """What a checkpoint holds of the hyperparameters."""
        hparams = detached(self.hparams)
        if isinstance(hparams, dict):
            hparams = {name: detached(value) for name, value in hparams.items()}
        if not is_picklable(hparams):
            unpicklable = [name for name, value in hparams.items() if not is_picklable(value)]
            for name in unpicklable:
                rank_zero_warn(
                    f"Hyperparameter {name!r} cannot be pickled, so checkpoints leave it out. Pass it to "
                    f"load_from_checkpoint(), and silence this with `self.save_hyperparameters(ignore=[{name!r}])`."
                )
            hparams = _without(copy.copy(hparams), unpicklable)
        if not hparams:
            return {}
        entries = {self.CHECKPOINT_HYPER_PARAMS_NAME: self._hparams_name} if hasattr(self, "_hparams_name") else {}
        if is_omegaconf(hparams):
            typed = {self.CHECKPOINT_HYPER_PARAMS_KEY: hparams, self.CHECKPOINT_HYPER_PARAMS_TYPE: type(hparams)}
            return {**entries, **typed}
        return {**entries, self.CHECKPOINT_HYPER_PARAMS_KEY: dict(hparams)}


def hyperparameters_to_log(
    module: HyperparametersMixin, datamodule: HyperparametersMixin | None
) -> dict[str, Any] | None:
    """What the loggers get at the start of a run, or None when neither object asked for that."""
    sources = [each for each in (module, datamodule) if each is not None and getattr(each, "_log_hyperparams", False)]
    if not sources:
        return None
    merged: dict[str, Any] = {}
    for source in sources:
        hparams = {key: value for key, value in source.hparams_initial.items() if key != "_class_path"}
        hparams |= getattr(source, "_hparams_tuned", {})
        if clashes := [key for key in hparams if key in merged and not _same(merged[key], hparams[key])]:
            raise RuntimeError(
                f"Error while merging hparams: the keys {clashes} have different values in the module and in the "
                "datamodule. Rename them, or pass `ignore=` or `logger=False` to one save_hyperparameters()."
            )
        merged.update(hparams)
    return merged


def _constructor_arguments(owner: object, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of the unbroken chain of constructors that `frame` runs in.

    A subclass's value beats its parent's, because that is the one that rebuilds the object. The arguments of an
    object that is building this one are kept too, but never replace this one's own.
    """
    if dataclasses.is_dataclass(owner):
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner) if field.init}
    arguments: dict[str, Any] = {}
    in_chain = False
    while frame is not None:
        built = _object_built_in(frame)
        # A constructor that calls super() has a __class__ cell; one that does not is no link in a chain.
        is_link = isinstance(built, HyperparametersMixin) and "__class__" in frame.f_code.co_freevars
        if is_link or (built is owner and not in_chain):
            in_chain = True
            found = get_init_args(frame)
            arguments.update(found if built is owner else _without(found, list(arguments)))
        elif in_chain:
            break
        frame = frame.f_back
    return arguments


def _object_built_in(frame: FrameType) -> object:
    if frame.f_code.co_name != "__init__":
        return None
    names, _, _, values = inspect.getargvalues(frame)
    return values.get(names[0]) if names else None


def _name_of(config: object, arguments: Mapping[str, Any]) -> str | None:
    """The constructor argument through which the config came, which is where loading puts it back."""
    identical = (name for name, value in arguments.items() if value is config)
    equal = (name for name, value in arguments.items() if _same(value, config))
    return next(identical, None) or next(equal, None)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if hasattr(type(first), "tolist"):
        return bool(first.tolist() == second.tolist())
    try:
        return first is second or bool(first == second)
    except (RuntimeError, ValueError):  # Containers of arrays have no single answer.
        return False


def _without(hparams: Any, names: Iterable[str]) -> Any:
    """Drop the names. An OmegaConf config is the user's own object and may be frozen, so that is copied."""
    present = [name for name in names if name in hparams]
    if present and is_omegaconf(hparams):
        return sys.modules["omegaconf"].OmegaConf.masked_copy(hparams, [key for key in hparams if key not in present])
    for name in present:
        hparams.pop(name, None)
    return hparams


def detached(value: Any) -> Any:
    """An OmegaConf config with the values that it has now, and without the parents that a pickle would take along."""
    if not is_omegaconf(value):
        return value
    return sys.modules["omegaconf"].OmegaConf.create(as_literal(value), flags={"allow_objects": True})


def as_literal(value: Any) -> Any:
    """Plain data from which OmegaConf reads back these very values, and finds no interpolation in their text."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if "${" in value else value
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_literal, value))
    if not is_omegaconf(value):
        return value
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(value)
    content = list(written) if isinstance(written, tuple) else written
    for key in content if isinstance(content, dict) else range(len(content)):
        with suppress(omegaconf.errors.OmegaConfBaseException):  # One that fails goes on failing, if it is ever read.
            content[key] = as_literal(value[key])
    return type(written)(content)


def _snapshot(value: Any) -> Any:
    """A deep copy, sharing only those hyperparameters that cannot be copied (open files, locks, generators)."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return (
            AttributeDict({key: _snapshot(item) for key, item in value.items()}) if isinstance(value, dict) else value
        )
