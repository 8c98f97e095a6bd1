"""Data, its preparation and its loaders in one object."""

import functools
import inspect
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from truestep.core.hooks import DataHooks
from truestep.core.hyperparameters import HyperparametersMixin
from truestep.core.saving import class_only, load_from_checkpoint
from truestep.runtime.containers import map_leaves


class LightningDataModule(DataHooks, HyperparametersMixin):
    """Override `setup` and the `*_dataloader` hooks, and give the object to the Trainer in place of loaders."""

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    name: str | None = None
    trainer: Any = None

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> Self:
        """A datamodule over datasets, or lists and dicts of them. Only the training data is shuffled."""
        options = {"batch_size": batch_size, "num_workers": num_workers}
        parameters = inspect.signature(cls.__init__).parameters
        takes_all = cls.__init__ is not LightningDataModule.__init__ and any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        datamodule = cls(**datamodule_kwargs, **{k: v for k, v in options.items() if takes_all or k in parameters})
        given = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for kind, datasets in given.items():
            if datasets is not None:
                make = functools.partial(_loaders, datasets, shuffle=kind == "train", **options)
                setattr(datamodule, f"{kind}_dataloader", make)
        return datamodule

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps for this datamodule."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def on_exception(self, exception: BaseException) -> None:
        """The run is ending with an exception."""

    @class_only
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """A new datamodule, built from the checkpoint's hyperparameters and `kwargs`, with the checkpoint's state."""
        return load_from_checkpoint(cls, checkpoint_path, map_location, hparams_file, None, weights_only, **kwargs)


def _loaders(datasets: Any, shuffle: bool, **options: Any) -> Any:
    def loader(dataset: Any) -> DataLoader[Any]:
        return DataLoader(dataset, shuffle=shuffle and not isinstance(dataset, IterableDataset), **options)

    return map_leaves(datasets, lambda item: not isinstance(item, list | tuple | dict), loader)
