"""Which of truestep's modules hold the names of each of Lightning's. Paths are relative to either package."""

from importlib.util import find_spec

ROOTS = ("lightning", "pytorch_lightning", "lightning_fabric")

# These, and all below them, have the same paths in both.
_SAME = "accelerators callbacks cli core demos loggers plugins profilers serve strategies trainer tuner utilities"
_FABRIC = ("accelerators", "plugins", "utilities", "loggers.logger")

# Modules of Lightning's whose names truestep's package of the same path exports.
_IN_PACKAGE = {
    "accelerators": "xla",
    "callbacks": "batch_size_finder callback device_stats_monitor finetuning lambda_function lr_finder "
    "prediction_writer pruning spike stochastic_weight_avg throughput_monitor weight_averaging",
    "demos": "boring_classes lstm transformer",
    "loggers": "comet litlogger mlflow neptune wandb",
    "plugins": "layer_sync",
    "plugins.environments": "cluster_environment kubeflow lightning lsf mpi slurm torchelastic xla",
    "plugins.io": "checkpoint_io torch_io xla xla_plugin",
    "plugins.precision": "amp bitsandbytes deepspeed double fsdp half precision transformer_engine xla",
    "profilers": "advanced base pytorch simple xla",
    "strategies": "ddp deepspeed fsdp model_parallel parallel single_xla xla",
    "tuner": "tuning",
}

# Modules that take names from elsewhere, in addition. "module:a,b" takes only those.
_ELSEWHERE = {
    "accelerators": "compat.private:find_usable_cuda_devices",
    "accelerators.cuda": "compat.private:find_usable_cuda_devices",
    "core.mixins": "core.hyperparameters",
    "core.mixins.hparams_mixin": "core.hyperparameters",
    "core.saving": "core.hparams_files utilities.cloud_io:get_filesystem",
    "plugins": "plugins.environments:ClusterEnvironment",
    "serve": "compat.stand_ins",
    "trainer": "runtime.seed:seed_everything",
    "trainer.connectors": "",
    "trainer.connectors.accelerator_connector": "compat.private:_AcceleratorConnector",
    "utilities.cloud_io": "compat.private:_load,_atomic_save",
    "utilities.data": "utilities.parsing:AttributeDict",
    "utilities.deepspeed": "compat.stand_ins",
    "utilities.rank_zero": "compat.private:LightningDeprecationWarning",
}
_MAIN = ":Callback,LightningDataModule,LightningModule,Trainer,seed_everything"
_QUIET = "utilities.warnings:disable_possible_user_warnings"
# Stand-ins for what truestep lacks, so that `isinstance` and class statements work.
_WITH_STAND_INS = ("accelerators", "loggers", "plugins", "profilers", "strategies")


def sources_of(name: str) -> list[str] | None:
    """Where the names of one of Lightning's modules are, in order, or None if truestep lacks the module."""
    root, _, path = name.partition(".")
    if root == "lightning":
        if not path:
            return [_MAIN]
        half, _, path = path.partition(".")
        root = {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"}.get(half, "")
    if root == "lightning_fabric":
        if path in ("", "loggers"):
            return ["loggers:Logger"] if path else [":seed_everything", _QUIET]
        return _sources(path) if any(f"{path}.".startswith(f"{kept}.") for kept in _FABRIC) else None
    if root == "pytorch_lightning":
        return _sources(path) if path else [_MAIN, _QUIET]
    return None


def _sources(path: str) -> list[str] | None:
    top, (package, _, leaf) = path.partition(".")[0], path.rpartition(".")
    if top not in _SAME.split():
        return None
    found = [path] * _exists(path)
    if leaf in _IN_PACKAGE.get(package, "").split() and _exists(package):
        found.append(package)
    if not found and path not in _ELSEWHERE:
        return None
    return found + _ELSEWHERE.get(path, "").split() + ["compat.stand_ins"] * (top in _WITH_STAND_INS)


def _exists(path: str) -> bool:
    try:
        return find_spec(f"truestep.{path}") is not None
    except ModuleNotFoundError:  # Its parent is missing, or is no package.
        return False
