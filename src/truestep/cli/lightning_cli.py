"""LightningCLI: from a command line and configs to a finished run."""

import enum
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import yaml
from torch.optim import Optimizer

from truestep.checkpoint import storage
from truestep.cli.instantiation import DescribingInstantiator, instantiate_class
from truestep.cli.optimizers import LRSchedulerTypeTuple, LRSchedulerTypeUnion, ReduceLROnPlateau
from truestep.cli.parser import LightningArgumentParser
from truestep.cli.save_config import SaveConfigCallback
from truestep.core.class_paths import distrusting, is_plain
from truestep.core.datamodule import LightningDataModule
from truestep.core.module import LightningModule
from truestep.engine.hooks import overrides
from truestep.runtime.seed import seed_everything
from truestep.trainer.removed import refuse_private_overrides
from truestep.trainer.trainer import Trainer
from truestep.utilities.cloud_io import locate
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn
from truestep.version import __version__

if TYPE_CHECKING:
    from jsonargparse import Namespace

ArgsType = Union[list[str], dict[str, Any], "Namespace", None]


class LightningCLI:
    """Parses the command line, builds the module, the data and the Trainer, and runs the subcommand.

    Args:
        model_class: The module's class, or a function that returns one. None lets the config name any.
        datamodule_class: The same for the datamodule, which is then optional.
        save_config_callback: The callback that saves the config, or None.
        save_config_kwargs: Its arguments.
        trainer_class: A subclass of Trainer, or a function that returns one.
        trainer_defaults: Defaults for the Trainer's arguments. Callbacks given here are always added.
        seed_everything_default: The default seed; True for the one in `PL_GLOBAL_SEED` or else 0; False for none.
        parser_kwargs: The parser's arguments, and under a subcommand's name those of its own parser.
        parser_class: The parser's class.
        subclass_mode_model: Whether the config chooses a subclass of `model_class`.
        subclass_mode_data: Whether it chooses a subclass of `datamodule_class`.
        args: A list of words, or a config as a dict, to read in place of the command line.
        run: False builds everything, and takes and runs no subcommand.
        auto_configure_optimizers: Whether to offer `--optimizer` and `--lr_scheduler`.
        load_from_checkpoint_support: Whether hyperparameters are saved as the config spells them.
    """

    def __init__(
        self,
        model_class: Callable[..., LightningModule] | None = None,
        datamodule_class: Callable[..., LightningDataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: dict[str, Any] | None = None,
        trainer_class: Callable[..., Trainer] = Trainer,
        trainer_defaults: dict[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: dict[str, Any] | None = None,
        parser_class: type[LightningArgumentParser] = LightningArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
        load_from_checkpoint_support: bool = True,
    ) -> None:
        refuse_private_overrides(self)
        self.save_config_callback, self.save_config_kwargs = save_config_callback, save_config_kwargs or {}
        self.trainer_class, self.trainer_defaults = trainer_class, trainer_defaults or {}
        self.parser_class, self.parser_kwargs = parser_class, parser_kwargs or {}
        self.seed_everything_default = seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self.model_class, self._model_class = model_class, model_class or LightningModule
        self.datamodule_class, self._datamodule_class = datamodule_class, datamodule_class or LightningDataModule
        self.subclass_mode_model = subclass_mode_model or model_class is None
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self._describes_hparams = load_from_checkpoint_support

        own = {name: value for name, value in self.parser_kwargs.items() if name in self.subcommands()}
        self.setup_parser(run, {name: value for name, value in self.parser_kwargs.items() if name not in own}, own)
        if args is not None and len(sys.argv) > 1:
            rank_zero_warn(f"LightningCLI was given `args`, so it does not read the command line {sys.argv[1:]}.")
        self.config: Any
        self.parse_arguments(self.parser, args)
        self.subcommand: str | None = self.config["subcommand"] if run else None
        self._parse_ckpt_path(args)
        self._set_seed()
        self.before_instantiate_classes()
        self.instantiate_classes()
        self.after_instantiate_classes()
        if self.subcommand is not None:
            self._run_subcommand(self.subcommand)

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """The Trainer's methods that are subcommands, each with the arguments that the command line does not offer."""
        others = {name: {"model", "dataloaders", "datamodule"} for name in ("validate", "test", "predict")}
        return {"fit": {"model", "train_dataloaders", "val_dataloaders", "datamodule"}, **others}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        """A new parser that takes `--config`."""
        parser = self.parser_class(**{"dump_header": [f"truestep=={__version__}"], **kwargs})
        parser.add_argument("-c", "--config", action="config", help="A config file, in YAML or JSON.")
        return parser

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        """Make `self.parser`, with all of its arguments."""
        self.parser = self.init_parser(**main_kwargs)
        self._subcommand_parsers: dict[str, LightningArgumentParser] = {}
        self._subcommand_method_arguments: dict[str, list[str]] = {}
        if not add_subcommands:
            return self._add_arguments(self.parser)
        choices = self.parser.add_subcommands()
        factory = self.trainer_class
        cls = factory if isinstance(factory, type) else inspect.signature(factory, eval_str=True).return_annotation
        for name, skipped in self.subcommands().items():
            summary = (inspect.getdoc(getattr(cls, name)) or name).partition("\n")[0]
            parser = self.init_parser(**{"description": summary, **subparser_kwargs.get(name, {})})
            self._add_arguments(parser)
            self._subcommand_parsers[name] = parser
            self._subcommand_method_arguments[name] = parser.add_method_arguments(cls, name, skip=set(skipped))
            choices.add_subcommand(name, parser, help=summary)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--seed_everything`."""
        text = "The seed, set before anything is built. true takes PL_GLOBAL_SEED or else 0, and false sets none."
        parser.add_argument("--seed_everything", type=bool | int, default=self.seed_everything_default, help=text)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--trainer`, `--model` and `--data`."""
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in self.trainer_defaults.items() if k != "callbacks"})
        parser.add_lightning_class_args(self._model_class, "model", self.subclass_mode_model)
        needs_data = self.datamodule_class is not None
        parser.add_lightning_class_args(self._datamodule_class, "data", self.subclass_mode_data, needs_data)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Override this to add arguments, defaults and links."""

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        self.add_core_arguments_to_parser(parser)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser._optimizers:
            parser.add_optimizer_args((Optimizer,))
        if self.auto_configure_optimizers and not parser._lr_schedulers:
            parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        self.link_optimizers_and_lr_schedulers(parser)

    @staticmethod
    def link_optimizers_and_lr_schedulers(parser: LightningArgumentParser) -> None:
        """Give each `link_to` key its optimizer or scheduler, in the form that `instantiate_class` takes."""
        for key, (classes, target) in (parser._optimizers | parser._lr_schedulers).items():
            if target != "AUTOMATIC":
                compute = None if isinstance(classes, tuple) else functools.partial(_with_class_path, classes)
                parser.link_arguments(key, target, compute_fn=compute)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Set `self.config`."""
        is_words = args is None or isinstance(args, list | tuple)
        self.config = parser.parse_args(args) if is_words else parser.parse_object(args)

    def _parse_ckpt_path(self, args: ArgsType) -> None:
        """Parse again, with the hyperparameters in the `--ckpt_path` file as the module's defaults."""
        path, weights_only = self._get(self.config, "ckpt_path"), self._get(self.config, "weights_only")
        if not (self.subcommand and isinstance(path, str | os.PathLike)):
            return
        fs, name = locate(path)
        checkpoint = storage.load(path, weights_only=weights_only, lazy=True) if fs.isfile(name) else {}
        saved = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY) or {}
        # Other objects, saved without the command line, have no form in a config.
        saved = {k: v for k, v in saved.items() if is_plain(v) or isinstance(v, tuple | enum.Enum | os.PathLike)}
        if not saved:
            return
        section = self._dumped(skip_link_targets=True).get("model") or {}
        defaults: dict[str, Any] = {f"model.{key}": saved[key] for key in section if key in saved}
        if "class_path" in section:
            if saved.get("_class_path", section["class_path"]).split(".")[-1] != section["class_path"].split(".")[-1]:
                return
            init_args = {key: saved[key] for key in section.get("init_args", {}) if key in saved}
            defaults = {"model": {"class_path": section["class_path"], "init_args": init_args}}
        with distrusting(os.fspath(path), weights_only):
            self._parser(self.subcommand).set_defaults(defaults)
            self.parse_arguments(self.parser, args)

    def _set_seed(self) -> None:
        seed = self._get(self.config, "seed_everything")
        if seed is not False:
            chosen = seed_everything(None if seed is True else seed, workers=True)
            self.config.get(str(self.subcommand), self.config)["seed_everything"] = chosen

    def before_instantiate_classes(self) -> None:
        """Override this to act on `self.config` before anything is built."""

    def instantiate_classes(self) -> None:
        """Build `self.model`, `self.datamodule` and `self.trainer`."""
        instantiators = []
        if self._describes_hparams:
            self.config_dump = self._dumped(skip_link_targets=False)
            for key, cls, base in (
                ("model", self._model_class, LightningModule),
                ("data", self._datamodule_class, LightningDataModule),
            ):
                instantiators.append((DescribingInstantiator(key, self.config_dump.get(key) or {}, cls), base, True))
        self.config_init = self.parser.instantiate_classes(self.config, instantiators=instantiators)
        self.datamodule, self.model = self._get(self.config_init, "data"), self._get(self.config_init, "model")
        self._add_configure_optimizers_method_to_model(self.subcommand)
        try:
            self.trainer = self.instantiate_trainer()
        except MisconfigurationException as error:
            if where := self.parser._where(str(error)).strip():
                error.add_note(where)
            raise

    def after_instantiate_classes(self) -> None:
        """Override this to act on what was built, before the subcommand runs."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """A new Trainer from the config, with `kwargs` in place of its values."""
        forced = [self._get(self.config_init, key) for key in self._parser(self.subcommand).callback_keys]
        return self._instantiate_trainer({**vars(self._get(self.config_init, "trainer")), **kwargs}, forced)

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Any]) -> Trainer:
        if "callbacks" not in config:
            rank_zero_warn("The Trainer's class takes no `callbacks`, so none are added and no config is saved.")
            return self.trainer_class(**config)
        groups = (config["callbacks"], callbacks, self.trainer_defaults.get("callbacks"))
        found = [each for group in groups for each in (group if isinstance(group, list | tuple) else [group])]
        if self.save_config_callback and not config.get("fast_dev_run"):
            section = self.config.get(str(self.subcommand), self.config)
            found.append(self.save_config_callback(self._parser(self.subcommand), section, **self.save_config_kwargs))
        return self.trainer_class(**{**config, "callbacks": [each for each in found if each is not None]})

    @staticmethod
    def configure_optimizers(
        lightning_module: LightningModule, optimizer: Optimizer, lr_scheduler: LRSchedulerTypeUnion | None = None
    ) -> Any:
        """What the module's `configure_optimizers` returns when the config gives the optimizer."""
        if isinstance(lr_scheduler, ReduceLROnPlateau):
            monitored = {"scheduler": lr_scheduler, "monitor": lr_scheduler.monitor}
            return {"optimizer": optimizer, "lr_scheduler": monitored}
        return optimizer if lr_scheduler is None else ([optimizer], [lr_scheduler])

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        if not self.auto_configure_optimizers:
            return
        parser = self._parser(subcommand)
        optimizer, scheduler = self._automatic(parser._optimizers), self._automatic(parser._lr_schedulers)
        if optimizer is None:
            if scheduler is not None:
                raise InvalidArgument("The config gives a scheduler but no optimizer for it. Add `--optimizer`.")
            return
        if overrides(self.model, "configure_optimizers"):
            model, cli = type(self.model).__name__, type(self).__name__
            rank_zero_warn(f"`{model}.configure_optimizers` will be overridden by `{cli}.configure_optimizers`.")
        arguments = (self.configure_optimizers, self.model, optimizer, scheduler)
        self.model.configure_optimizers = functools.partial(_new_optimizers, *arguments)

    def _automatic(self, added: dict[str, tuple[Any, str]]) -> Any:
        """The config of the one optimizer or scheduler that is linked to nothing, if it was chosen."""
        keys = [key for key, (_, target) in added.items() if target == "AUTOMATIC"]
        if len(keys) > 1:
            raise InvalidArgument(
                f"LightningCLI sets up one optimizer and one scheduler, but has {keys}. Give each a `link_to`, or "
                "take OptimizerCallable and LRSchedulerCallable arguments in the module."
            )
        if not keys or (section := self._get(self.config_init, keys[0])) is None:
            return None
        classes = added[keys[0]][0]
        return section.as_dict() if isinstance(classes, tuple) else _with_class_path(classes, section)

    def before_fit(self) -> None:
        """Run the searches that `auto_scale_batch_size` and `auto_lr_find` ask for."""
        if self.trainer.auto_lr_find and "configure_optimizers" in vars(self.model):
            raise InvalidArgument(
                "`auto_lr_find` sets the module's rate, which `--optimizer` does not read. Use a LearningRateFinder."
            )
        if self.trainer.auto_lr_find or self.trainer.auto_scale_batch_size:
            self.trainer.tune(self.model, datamodule=self.datamodule)

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, f"before_{subcommand}", lambda: None)()
        getattr(self.trainer, subcommand)(**self._prepare_subcommand_kwargs(subcommand))
        getattr(self, f"after_{subcommand}", lambda: None)()

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        offered = self._subcommand_method_arguments[subcommand]
        kwargs = {name: value for name, value in vars(self.config_init[subcommand]).items() if name in offered}
        return {**kwargs, "model": self.model, **({} if self.datamodule is None else {"datamodule": self.datamodule})}

    def _parser(self, subcommand: str | None) -> LightningArgumentParser:
        return self.parser if subcommand is None else self._subcommand_parsers[subcommand]

    def _get(self, config: Any, key: str, default: Any = None) -> Any:
        return config.get(str(self.subcommand), config).get(key, default)

    def _dumped(self, skip_link_targets: bool) -> dict[str, Any]:
        """The subcommand's config as plain data."""
        options = {"skip_link_targets": skip_link_targets, "skip_validation": True, **self.parser._keeping_none()}
        dumped = yaml.safe_load(self.parser.dump(self.config, format="yaml", **options))
        return dict(dumped.get(self.subcommand, dumped))


def _with_class_path(cls: type, init_args: Any) -> Any:
    return {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": init_args.as_dict()}


def _new_optimizers(configure: Callable[..., Any], module: LightningModule, optimizer: Any, scheduler: Any) -> Any:
    """Built at each call, for the parameters that the module has by then."""
    built = instantiate_class(module.parameters(), optimizer)
    return configure(module, built, scheduler and instantiate_class(built, scheduler))
