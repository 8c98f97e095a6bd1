import importlib
import inspect
import pkgutil
from operator import attrgetter

import pytest

import truestep
from truestep.compat import resolve
from truestep.utilities.exceptions import MisconfigurationException

# Names that public projects import, beyond the classes that the packages export.
NAMES = """
    __version__ seed_everything trainer.Trainer trainer.seed_everything tuner.tuning.Tuner
    accelerators.AcceleratorRegistry.register strategies.StrategyRegistry.register
    callbacks.progress.tqdm_progress.Tqdm cli.ArgsType cli.LRSchedulerTypeTuple cli.LightningArgumentParser
    cli.LightningCLI.configure_optimizers cli.SaveConfigCallback cli.instantiate_class
    core.datamodule.LightningDataModule core.mixins.HyperparametersMixin core.optimizer.LightningOptimizer
    core.saving.get_filesystem core.saving.load_hparams_from_yaml core.hooks.ModelHooks demos.boring_classes.BoringModel
    loggers.logger.rank_zero_experiment loggers.neptune.NeptuneLogger plugins.environments.LightningEnvironment
    trainer.connectors.accelerator_connector._AcceleratorConnector trainer.states.RunningStage.SANITY_CHECKING
    trainer.states.TrainerFn.FITTING utilities.exceptions.MisconfigurationException utilities.memory.is_oom_error
    utilities.model_summary.model_summary.ModelSummary utilities.model_summary.summarize utilities.parsing.AttributeDict
    utilities.parsing.get_init_args utilities.rank_zero.rank_prefixed_message utilities.rank_zero_info
    utilities.types.EVAL_DATALOADERS utilities.types.OptimizerLRScheduler utilities.types.STEP_OUTPUT
    utilities.types._EVALUATE_OUTPUT utilities.types._PREDICT_OUTPUT utilities.warnings.PossibleUserWarning
"""
PACKAGES = ["accelerators", "callbacks", "loggers", "plugins", "plugins.environments", "profilers", "strategies"]
FABRIC_NAMES = """
    seed_everything plugins.CheckpointIO plugins.io.torch_io.TorchCheckpointIO plugins.precision.Precision
    plugins.environments.slurm.SLURMEnvironment loggers.logger.rank_zero_experiment utilities.cloud_io._load
    utilities.data.AttributeDict utilities.seed.reset_seed utilities.types._DEVICE utilities.types._MAP_LOCATION_TYPE
    utilities.types._PATH utilities.rank_zero.rank_zero_only utilities.apply_func.move_data_to_device
"""


@pytest.mark.parametrize(
    ("root", "names"),
    [
        ("lightning.pytorch", NAMES),
        ("pytorch_lightning", NAMES),
        ("lightning.fabric", FABRIC_NAMES),
        ("lightning_fabric", FABRIC_NAMES),
    ],
    ids=["pytorch", "old pytorch", "fabric", "old fabric"],
)
def test_the_names_in_use_resolve(root, names):
    assert None not in attrgetter(*names.split())(resolve(root))


@pytest.mark.parametrize("package", PACKAGES)
def test_each_exported_class_is_at_both_of_its_paths(package):
    real = importlib.import_module(f"lightning.pytorch.{package}")
    classes = [kind for kind in vars(real).values() if inspect.isclass(kind) and "_graveyard" not in kind.__module__]
    classes = [kind for kind in classes if kind.__module__.startswith("lightning.") and kind.__name__[0] != "_"]
    assert classes
    for kind in classes:
        if not kind.__name__.endswith("PrecisionPlugin"):
            exported = getattr(resolve(real.__name__), kind.__name__)
            assert exported is getattr(resolve(kind.__module__), kind.__name__)


def test_a_resolved_module_is_truesteps_under_lightnings_name():
    module = resolve("lightning.pytorch.callbacks.model_checkpoint")
    assert module.ModelCheckpoint is truestep.callbacks.ModelCheckpoint
    assert module is resolve("lightning").pytorch.callbacks.model_checkpoint
    assert module.__name__ == "lightning.pytorch.callbacks.model_checkpoint"
    assert "EarlyStopping" in dir(resolve("pytorch_lightning.callbacks"))
    assert {"Trainer", "seed_everything"} <= set(resolve("lightning").__all__)


def test_truesteps_own_layers_are_not_lightnings():
    hidden = {each.name for each in pkgutil.iter_modules(truestep.__path__)}
    hidden -= {each.name for each in pkgutil.iter_modules(importlib.import_module("lightning.pytorch").__path__)}
    assert "engine" in hidden
    assert [name for name in hidden if hasattr(resolve("lightning.pytorch"), name)] == []


@pytest.mark.parametrize(
    "name", ["lightning.app", "lightning_fabric.strategies", "pytorch_lightning.cli.x", "torch", ""]
)
def test_a_lacking_module_says_so(name):
    with pytest.raises(ModuleNotFoundError, match=f"has no `{name}`"):
        resolve(name)


@pytest.mark.parametrize("root", ["lightning", "lightning.fabric", "lightning_fabric"])
def test_fabric_says_that_it_is_not_supported(root):
    with pytest.raises(AttributeError, match="Fabric is not supported"):
        resolve(root).Fabric  # noqa: B018


def test_a_stand_in_can_be_subclassed_but_not_made():
    strategies = resolve("lightning.pytorch.strategies")

    class Mine(strategies.DeepSpeedStrategy):
        def __init__(self):
            pass

    assert issubclass(Mine, strategies.DDPStrategy)
    with pytest.raises(MisconfigurationException, match=r"no DeepSpeedStrategy\. FSDPStrategy"):
        Mine()


def test_usable_gpus_are_no_more_than_there_are():
    find = resolve("lightning.pytorch.accelerators").find_usable_cuda_devices
    assert find(0) == []
    with pytest.raises(ValueError, match="more GPUs than are usable"):
        find(1000)
