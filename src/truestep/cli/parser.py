"""The argument parser, which is the same on jsonargparse 4 and 5."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn
from unittest import mock

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep.cli import config_text
from truestep.cli.optimizers import LRSchedulerTypeTuple
from truestep.core.callback import Callback
from truestep.core.class_paths import NEEDS_JSONARGPARSE, our_imports
from truestep.core.datamodule import LightningDataModule
from truestep.core.module import LightningModule
from truestep.trainer.trainer import Trainer
from truestep.utilities.exceptions import InvalidArgument

try:
    import jsonargparse
    import jsonargparse.typing
    from jsonargparse._loaders_dumpers import loaders

    _Base: Any = jsonargparse.ArgumentParser
except ModuleNotFoundError:  # Libraries import this package for its type aliases alone.
    _Base = object

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml")
_outermost: ContextVar["LightningArgumentParser | None"] = ContextVar("outermost", default=None)


def _guarded(name: str, reads: bool = True) -> Callable[..., Any]:
    """jsonargparse's method, with Lightning's class paths mapped and, if it reads text, that checked."""

    def method(self: "LightningArgumentParser", *args: Any, **kwargs: Any) -> Any:
        with self._reading() if reads else our_imports():
            return getattr(super(LightningArgumentParser, self), name)(*args, **kwargs)

    return functools.wraps(getattr(_Base, name, method))(method)


class LightningArgumentParser(_Base):  # type: ignore[misc]
    """jsonargparse's parser, with ways to add a Trainer, modules, callbacks, optimizers and schedulers."""

    def __init__(
        self,
        *args: Any,
        description: str = "Lightning Trainer command line tool",
        env_prefix: str = "PL",
        default_env: bool = False,
        **kwargs: Any,
    ) -> None:
        if _Base is object:
            raise ModuleNotFoundError(NEEDS_JSONARGPARSE)
        super().__init__(*args, description=description, env_prefix=env_prefix, default_env=default_env, **kwargs)
        self.callback_keys: list[str] = []
        # By key, the class or classes and what they are linked to.
        self._optimizers: dict[str, tuple[Any, str]] = {}
        self._lr_schedulers: dict[str, tuple[Any, str]] = {}
        self._config_files: list[str] = []

    def add_lightning_class_args(
        self, lightning_class: Callable[..., Any], nested_key: str, subclass_mode: bool = False, required: bool = True
    ) -> list[str]:
        """Add the arguments of a Trainer, module, datamodule or callback, or of a function that returns one.

        With `subclass_mode`, the config chooses any subclass by `class_path`, and has to if `required`.
        """
        cls: Any = lightning_class
        if callable(cls) and not isinstance(cls, type):
            cls = (getattr(jsonargparse, "class_from_function", None) or jsonargparse.typing.class_from_function)(cls)
        if not (isinstance(cls, type) and issubclass(cls, Trainer | LightningModule | LightningDataModule | Callback)):
            raise InvalidArgument(
                f"`{nested_key}` takes a subclass of truestep's Trainer, LightningModule, LightningDataModule or "
                f"Callback, or a function annotated as returning one, but received {lightning_class!r}."
            )
        if issubclass(cls, Callback):
            self.callback_keys.append(nested_key)
        add = self.add_class_arguments
        options: dict[str, bool] = {"instantiate": not issubclass(cls, Trainer), "sub_configs": True}
        if subclass_mode:
            add, options = self.add_subclass_arguments, {"required": required}
        added: list[str] = add(cls, nested_key, fail_untyped=False, **options)
        return added

    def add_optimizer_args(
        self, optimizer_class: Any = (Optimizer,), nested_key: str = "optimizer", link_to: str = "AUTOMATIC"
    ) -> None:
        """Add one optimizer's arguments, or for a tuple a choice among subclasses. `link_to` is a key that gets it."""
        self._add_uninstantiated(optimizer_class, Optimizer, nested_key, skip="params")
        self._optimizers[nested_key] = (optimizer_class, link_to)

    def add_lr_scheduler_args(
        self,
        lr_scheduler_class: Any = LRSchedulerTypeTuple,
        nested_key: str = "lr_scheduler",
        link_to: str = "AUTOMATIC",
    ) -> None:
        """As `add_optimizer_args`, for a scheduler."""
        self._add_uninstantiated(lr_scheduler_class, LRScheduler, nested_key, skip="optimizer")
        self._lr_schedulers[nested_key] = (lr_scheduler_class, link_to)

    def _add_uninstantiated(self, classes: Any, base: type, key: str, skip: str) -> None:
        is_choice = isinstance(classes, tuple)
        if not all(isinstance(cls, type) and issubclass(cls, base) for cls in (classes if is_choice else [classes])):
            raise InvalidArgument(f"`{key}` takes one or a tuple of {base.__name__} classes, but received {classes!r}.")
        add = (
            self.add_subclass_arguments if is_choice else functools.partial(self.add_class_arguments, sub_configs=True)
        )
        add(classes, key, instantiate=False, fail_untyped=False, skip={skip})

    parse_args = _guarded("parse_args")
    parse_object = _guarded("parse_object")
    parse_string = _guarded("parse_string")
    parse_env = _guarded("parse_env")
    get_defaults = _guarded("get_defaults")
    set_defaults = _guarded("set_defaults")
    validate = _guarded("validate", reads=False)
    dump = _guarded("dump", reads=False)
    save = _guarded("save", reads=False)
    if hasattr(_Base, "instantiate"):
        instantiate = _guarded("instantiate", reads=False)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Parse a config file."""
        with self._reading() as outermost:
            outermost._config_files.append(os.path.abspath(path))
            if os.path.isfile(path) and os.path.getsize(path) > config_text.MAX_BYTES:
                self.error(f"{path} is refused: it is larger than {config_text.MAX_BYTES // 2**20} MiB")
            return super().parse_path(path, *args, **kwargs)

    def instantiate_classes(self, cfg: Any, *args: Any, instantiators: Any = (), **kwargs: Any) -> Any:
        """The config with its classes built. jsonargparse 5 calls this `instantiate`."""
        if "instantiators" in inspect.signature(getattr(self, "instantiate", lambda: None)).parameters:
            return self.instantiate(cfg, *args, instantiators=list(instantiators) or None, **kwargs)
        for instantiator in instantiators:
            self.add_instantiator(*instantiator)
        with our_imports():
            return super().instantiate_classes(cfg, *args, **kwargs)

    def error(self, message: str, *args: Any) -> NoReturn:
        """Exit, or raise if `exit_on_error` is off, naming the config file that holds the key."""
        if self.exit_on_error or self is _outermost.get():
            message += self._where(message)
        super().error(message, *args)
        raise AssertionError("jsonargparse's error() does not return")

    def _where(self, message: str) -> str:
        files = (_outermost.get() or self)._files()
        found = config_text.files_that_set(message, files)
        if not found and re.search(r"line \d|Unexpected config|xa0|\xa0", message):  # It could not be read.
            found = self._config_files[-1:] or files[-1:]
        return "".join(f"\nSee the config {path}.{config_text.invisible_faults(path)}" for path in found)

    def _files(self) -> list[str]:
        """The config files that the last parse may have read."""
        words = [word.rpartition("=")[2] for word in getattr(self, "args", None) or sys.argv[1:]]
        named = [os.path.abspath(word) for word in words if word.lower().endswith(_CONFIG_SUFFIXES)]
        return [path for path in dict.fromkeys([*named, *self._config_files]) if os.path.isfile(path)]

    def _keeping_none(self) -> dict[str, bool]:
        """The option with which `dump` and `save` write null values."""
        return {"skip_unset" if "skip_unset" in inspect.signature(_Base.dump).parameters else "skip_none": False}

    @contextmanager
    def _reading(self) -> Iterator["LightningArgumentParser"]:
        """Check all text and map Lightning's class paths, for this parser and those that it makes."""
        if (outermost := _outermost.get()) is not None:
            yield outermost
            return
        if self.parser_mode not in loaders:  # OmegaConf's loader is registered at its first use.
            _Base(parser_mode=self.parser_mode).parse_string("{}")
        token = _outermost.set(self)
        try:
            with our_imports(), mock.patch.dict(loaders, {k: config_text.checked(v) for k, v in loaders.items()}):
                yield self
        except config_text.RefusedConfig as refusal:
            reason, text = refusal.args
            found = (path for path in self._files() if config_text.text_of(path) == text[: config_text.MAX_BYTES + 1])
            super().error(f"{next(found, f'The config that starts {text[:40]!r}')} is refused: {reason}")
        except UnicodeDecodeError:
            found = (path for path in self._files() if "\ufffd" in config_text.text_of(path))
            super().error(f"{next(found, 'A config file')} is not in UTF-8. Save it again in that encoding.")
        finally:
            _outermost.reset(token)
