"""Classes that truestep lacks. They can be imported, subclassed and tested for, but not made."""

import functools
import pkgutil
from typing import Any, NoReturn

import truestep
from truestep.utilities.exceptions import MisconfigurationException

__all__: list[str] = []

_NO_XLA = 'truestep runs on CPUs and GPUs: give `accelerator="auto"`'
_CLUSTER = "plugins.environments.ClusterEnvironment"
# The base class, the names, and the nearest thing that works.
_LACKING = [
    ("strategies.DDPStrategy", "DeepSpeedStrategy", "FSDPStrategy shards parameters, gradients and optimizer state"),
    ("strategies.Strategy", "XLAStrategy SingleDeviceXLAStrategy", _NO_XLA),
    ("accelerators.Accelerator", "XLAAccelerator TPUAccelerator", _NO_XLA),
    ("plugins.Precision", "XLAPrecision DeepSpeedPrecision TransformerEnginePrecision", 'Use `precision="bf16-mixed"`'),
    ("plugins.Precision", "BitsandbytesPrecision", "Put bitsandbytes' layers in the module yourself"),
    ("plugins.Precision", "FSDPPrecision", "Give the Trainer `precision`"),
    ("", "LayerSync TorchSyncBatchNorm", "Give the Trainer `sync_batchnorm=True`"),
    ("", "convert_zero_checkpoint_to_fp32_state_dict", "Convert a DeepSpeed checkpoint with DeepSpeed's own tools"),
    ("", "ServableModule ServableModuleValidator", "Export the model with `to_onnx` or `to_torchscript`"),
    ("plugins.CheckpointIO", "XLACheckpointIO", "Use TorchCheckpointIO"),
    (_CLUSTER, "XLAEnvironment", _NO_XLA),
    (_CLUSTER, "KubeflowEnvironment LSFEnvironment MPIEnvironment", "Use torchrun, or subclass ClusterEnvironment"),
    ("profilers.Profiler", "XLAProfiler", "Use PyTorchProfiler"),
    ("loggers.Logger", "NeptuneLogger LitLogger", "Use WandbLogger, MLFlowLogger, CometLogger or TensorBoardLogger"),
]


@functools.cache
def _stand_in(name: str, base: str, advice: str) -> type:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MisconfigurationException(f"truestep has no {name}. {advice}.")

    absent = dict.fromkeys(("is_available", "detect"), staticmethod(lambda: False))
    parent = pkgutil.resolve_name(f"truestep.{base}") if base else object
    return type(name, (parent,), {"__new__": refuse, "__module__": __name__, **absent})


def __getattr__(name: str) -> Any:
    if name in ("PrecisionPlugin", "MixedPrecisionPlugin", "HalfPrecisionPlugin", "DoublePrecisionPlugin"):
        return getattr(truestep.plugins, name.removesuffix("Plugin"))  # their names until Lightning 2.1
    for base, names, advice in _LACKING:
        if name in names.split():
            return _stand_in(name, base, advice)
    raise AttributeError(name)
