"""From `accelerator`, `devices`, `strategy`, `precision` and `plugins` to a runtime."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truestep.accelerators import Accelerator, AcceleratorRegistry, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from truestep.plugins import CheckpointIO, DoublePrecision, HalfPrecision, MixedPrecision, Precision, TorchCheckpointIO
from truestep.runtime.cluster import (
    ClusterEnvironment,
    LightningEnvironment,
    ProcessGroupEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from truestep.runtime.job import JOB
from truestep.runtime.runtime import Runtime
from truestep.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_only, rank_zero_warn

Plugin = Precision | CheckpointIO | ClusterEnvironment

_ACCELERATORS: dict[str, type[Accelerator]] = {"mps": MPSAccelerator, "cuda": CUDAAccelerator, "cpu": CPUAccelerator}
_PRECISIONS = ("64-true", "32-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed")
_PRECISION_ALIASES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# What Lightning calls on these objects and truestep does not: an override would silently do nothing.
_NEVER_CALLED = {
    Precision: "backward pre_backward post_backward optimizer_step connect convert_output unscale_gradients "
    "on_save_checkpoint on_load_checkpoint teardown",
    Strategy: "setup setup_environment setup_optimizers setup_precision_plugin model_to_device batch_to_device "
    "backward pre_backward post_backward optimizer_step optimizer_state training_step post_training_step "
    "validation_step test_step predict_step process_dataloader lightning_module_state_dict load_model_state_dict "
    "load_optimizer_state_dict save_checkpoint load_checkpoint model_sharded_context tensor_init_context teardown "
    "on_exception on_train_start on_train_end on_train_batch_start on_validation_start on_validation_end on_test_start "
    "on_test_end on_predict_start on_predict_end configure_ddp _setup_model setup_distributed "
    "barrier broadcast reduce all_gather reduce_boolean_decision",
}


class Hardware(NamedTuple):
    strategy: Strategy
    runtime: Runtime
    io: CheckpointIO
    devices: list[torch.device]
    num_nodes: int


def choose_hardware(
    accelerator: Any, strategy: Any, devices: Any, num_nodes: int, precision: Any, plugins: Any
) -> Hardware:
    if type(num_nodes) is not int or num_nodes < 1:
        raise InvalidArgument(f"`num_nodes` is an int of 1 or more, but received {num_nodes!r}.")
    if isinstance(accelerator, str) and accelerator in AcceleratorRegistry and accelerator not in _ACCELERATORS:
        accelerator = AcceleratorRegistry.get(accelerator)
    _refuse_unsupported(accelerator, strategy)
    if isinstance(strategy, str) and strategy in StrategyRegistry:
        strategy = StrategyRegistry.get(strategy)
    elif strategy not in ("auto", "single_device") and not isinstance(strategy, Strategy):
        raise InvalidArgument(f'`strategy` is "auto", a Strategy or one of {list(StrategyRegistry)}, not {strategy!r}.')
    plugins = [] if plugins is None else list(plugins) if isinstance(plugins, Sequence) else [plugins]
    own_devices = getattr(strategy, "parallel_devices", None)
    if isinstance(strategy, Strategy):
        brought = (strategy.precision_plugin, strategy.checkpoint_io, getattr(strategy, "cluster_environment", None))
        plugins += filter(None, brought)
        accelerator = _accelerator_with(
            strategy, own_devices[0].type if own_devices and accelerator == "auto" else accelerator
        )
    if unknown := [plugin for plugin in plugins if not isinstance(plugin, Plugin)]:
        raise InvalidArgument(f"`plugins` takes a Precision, a CheckpointIO and a ClusterEnvironment, not {unknown}.")

    chosen, cluster = _accelerator(accelerator), _one(plugins, ClusterEnvironment) or _detect_cluster()
    single = strategy == "single_device" or isinstance(strategy, SingleDeviceStrategy)
    launched = cluster.local_world_size()
    if devices == "auto":
        devices = (
            1 if single else launched or (1 if _is_interactive() and strategy == "auto" else chosen.auto_device_count())
        )
        num_nodes = (
            max(cluster.world_size() // launched, 1) if launched and not single and num_nodes == 1 else num_nodes
        )
    if launched and chosen.auto_device_count() == 1 and not isinstance(chosen, CPUAccelerator) and type(devices) is int:
        parallel = chosen.get_parallel_devices(chosen.parse_devices(1)) * devices  # Each task sees just its own device.
    else:
        parallel = own_devices or chosen.get_parallel_devices(chosen.parse_devices(devices))
    if isinstance(strategy, str):
        several = not single and len(parallel) * num_nodes > 1
        start_method = "fork" if _is_interactive() else "popen"
        strategy = DDPStrategy(start_method=start_method) if several else SingleDeviceStrategy(parallel[0])
    if isinstance(strategy, ParallelStrategy):
        if parallel[0].type == "mps":
            raise InvalidArgument('MPS runs in one process. Use `strategy="auto"`, or `accelerator="cpu"`.')
        if isinstance(cluster, ProcessGroupEnvironment) and parallel[0].type == "cuda" and len(parallel) == 1:
            parallel = [torch.device("cuda", torch.cuda.current_device())]
        strategy.cluster_environment = cluster
    strategy.accelerator = chosen
    strategy.precision_plugin = _precision(precision, _one(plugins, Precision), parallel[0].type)
    strategy.checkpoint_io = io = _one(plugins, CheckpointIO) or TorchCheckpointIO()
    _refuse_unused_overrides(strategy, Strategy)
    _refuse_unused_overrides(strategy.precision_plugin, Precision)
    runtime = strategy._make_runtime(parallel, num_nodes, strategy.precision_plugin)
    runtime.cluster = cluster
    if isinstance(strategy, ParallelStrategy):
        cluster.validate_settings(len(parallel), num_nodes)
        rank_zero_only.rank = runtime.rank
    if runtime.saves_shards and type(getattr(io, "checkpoint_io", io)) is not TorchCheckpointIO:
        raise InvalidArgument(f"{type(io).__name__} stores one file, so it needs full checkpoints, not sharded ones.")
    return Hardware(strategy, runtime, io, [runtime.device] if single else parallel, num_nodes)


def _detect_cluster() -> ClusterEnvironment:
    if ProcessGroupEnvironment.detect() and not JOB.made_group:
        return ProcessGroupEnvironment()
    return next(kind() for kind in (TorchElasticEnvironment, SLURMEnvironment, LightningEnvironment) if kind.detect())


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _refuse_unsupported(accelerator: Any, strategy: Any) -> None:
    if isinstance(strategy, str) and strategy.startswith("deepspeed"):
        raise InvalidArgument(
            'DeepSpeed is not supported. For stage 3 use `strategy="fsdp"`, and for stages 1 and 2 '
            '`FSDPStrategy(sharding_strategy="SHARD_GRAD_OP")`.'
        )
    if accelerator in ("tpu", "xla") or (isinstance(strategy, str) and re.search("xla|tpu", strategy)):
        raise InvalidArgument('XLA and TPUs are not supported. Use `accelerator="cuda"` with "ddp" or "fsdp".')


def set_backend_flags(deterministic: bool | str | None, benchmark: bool | None) -> None:
    if deterministic not in (None, True, False, "warn"):
        raise InvalidArgument(f'`deterministic` is True, False or "warn", but received {deterministic!r}.')
    if deterministic and benchmark:
        rank_zero_warn("`benchmark=True` lets cuDNN pick algorithms by timing, so the run is not deterministic.")
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
    # The call imports torch's compiler settings, which takes a second, so it is made only to change something.
    if deterministic or (deterministic is False and torch.are_deterministic_algorithms_enabled()):
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def _accelerator_with(strategy: Strategy, accelerator: Any) -> Any:
    if strategy.accelerator is not None:
        if accelerator != "auto" and type(_accelerator(accelerator)) is not type(strategy.accelerator):
            raise InvalidArgument(f"`accelerator={accelerator!r}` is not the strategy's {strategy.accelerator!r}.")
        return strategy.accelerator
    if not isinstance(strategy, SingleDeviceStrategy):
        return accelerator
    kind = strategy.root_device.type
    if isinstance(accelerator, str) and accelerator not in ("auto", kind, "gpu" if kind != "cpu" else kind):
        raise InvalidArgument(f"`accelerator={accelerator!r}` does not have the strategy's device, {kind!r}.")
    return kind if accelerator == "auto" else accelerator


def _accelerator(accelerator: Any) -> Accelerator:
    if isinstance(accelerator, Accelerator):
        candidates = [accelerator]
    elif accelerator in ("auto", "gpu", *_ACCELERATORS):
        names = {"auto": list(_ACCELERATORS), "gpu": ["mps", "cuda"]}.get(accelerator, [accelerator])
        candidates = [_ACCELERATORS[name]() for name in names]
    else:
        raise InvalidArgument(
            f'`accelerator` is "auto", "cpu", "gpu", "cuda", "mps" or an Accelerator, but received {accelerator!r}.'
        )
    found = next((candidate for candidate in candidates if candidate.is_available()), None)
    if found is None:
        usable = [name for name, kind in _ACCELERATORS.items() if kind.is_available()]
        raise MisconfigurationException(f"`accelerator={accelerator!r}` is not available here. These are: {usable}.")
    return found


def _one(plugins: list[Any], kind: type) -> Any:
    found = list({id(plugin): plugin for plugin in plugins if isinstance(plugin, kind)}.values())
    if len(found) > 1:
        raise InvalidArgument(f"Give one {kind.__name__} plugin, not {found}.")
    return found[0] if found else None


def _precision(given: Any, plugin: Precision | None, device_type: str) -> Precision:
    name = _PRECISION_ALIASES.get(str(given), given)
    if name is not None and name not in _PRECISIONS:
        raise InvalidArgument(f"`precision` is one of {list(_PRECISIONS)}, but received {given!r}.")
    if plugin is not None:
        if name not in (None, plugin.precision):
            raise InvalidArgument(f"`precision={given!r}` contradicts the plugin's {plugin.precision!r}. Give one.")
        return plugin
    if name == "16-mixed" and device_type == "cpu":
        rank_zero_warn('On the CPU, `precision="16-mixed"` runs as "bf16-mixed". A MixedPrecision plugin can insist.')
        name = "bf16-mixed"
    if name == "64-true" and device_type == "mps":
        raise InvalidArgument('MPS has no 64-bit floats. Use `precision="32-true"` or `accelerator="cpu"`.')
    if name in (None, "32-true", "64-true"):
        return DoublePrecision() if name == "64-true" else Precision()
    return HalfPrecision(name) if name.endswith("true") else MixedPrecision(name, device_type)


def _refuse_unused_overrides(option: Any, base: type) -> None:
    written = {name for cls in type(option).__mro__ if not cls.__module__.startswith("truestep.") for name in vars(cls)}
    if unused := sorted(written.intersection(_NEVER_CALLED[base].split())):
        raise MisconfigurationException(
            f"{type(option).__name__} overrides {unused}, which truestep's loops do not call. Move that code to a "
            "hook of the LightningModule or of a Callback."
        )
