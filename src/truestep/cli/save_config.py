"""Saving the config of a run beside its logs."""

import itertools
import os
from typing import Any

from truestep.checkpoint.atomic import replacing
from truestep.cli.parser import LightningArgumentParser
from truestep.core.callback import Callback
from truestep.core.module import LightningModule
from truestep.trainer.trainer import Trainer
from truestep.utilities.cloud_io import locate
from truestep.utilities.exceptions import InvalidArgument


class SaveConfigCallback(Callback):
    """Writes the whole config to the log folder when a run starts.

    Args:
        parser: The parser that read the config.
        config: The config.
        config_filename: The file's name.
        overwrite: Whether to replace another config of that name.
        multifile: Whether parts that came from files of their own are saved in such files.
        save_to_log_dir: False leaves the saving to `save_config`.
    """

    def __init__(
        self,
        parser: LightningArgumentParser,
        config: Any,
        config_filename: str = "config.yaml",
        overwrite: bool = False,
        multifile: bool = False,
        save_to_log_dir: bool = True,
    ) -> None:
        if not save_to_log_dir and type(self).save_config is SaveConfigCallback.save_config:
            raise InvalidArgument("With `save_to_log_dir=False` nothing is saved, unless you override `save_config`.")
        self.parser, self.config, self.config_filename = parser, config, config_filename
        self.overwrite, self.multifile, self.save_to_log_dir = overwrite, multifile, save_to_log_dir
        self.already_saved = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.already_saved:
            return
        if self.save_to_log_dir:
            path = os.path.join(trainer.log_dir or trainer.default_root_dir, self.config_filename)
            resuming = stage == "fit" and trainer.ckpt_path is not None
            if not trainer.strategy.broadcast(trainer.is_global_zero and self._write(path, resuming)):
                raise RuntimeError(
                    f"{type(self).__name__} expected {path} to NOT exist, or to hold this run's config. Move it, or "
                    'give LightningCLI `save_config_kwargs={"overwrite": True}` or `save_config_callback=None`.'
                )
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)
        self.already_saved = True

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Override this to save the config somewhere else too. It runs on the first rank only."""

    def _write(self, path: str, resuming: bool) -> bool:
        """Whether the config is now on file. A resumed run shares its folder with its earlier configs."""
        options = self.parser._keeping_none()
        text = self.parser.dump(self.config, **options).encode()
        stem, extension = os.path.splitext(path)
        for number in itertools.count(1):
            fs, name = locate(path)
            if self.overwrite or not fs.exists(name) or fs.cat_file(name) == text:
                break
            if not resuming:
                return False
            path = f"{stem}.resumed-{number}{extension}"
        with replacing(path) as sink:
            sink.write(text)
        if self.multifile:
            self.parser.save(self.config, path, overwrite=True, multifile=True, **options)
        return True
