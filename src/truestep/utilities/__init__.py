"""Helpers that Lightning programs import."""

from importlib import import_module
from typing import Any

# Every layer imports this package, so names that live in those layers are fetched on first use.
_HOMES = {
    "truestep.data.combined": ["CombinedLoader"],
    "truestep.runtime.containers": ["move_data_to_device"],
    "truestep.utilities.data": ["suggested_max_num_workers"],
    "truestep.utilities.distributed": ["is_shared_filesystem"],
    "truestep.utilities.enums": ["GradClipAlgorithmType", "LightningEnum"],
    "truestep.utilities.grads": ["grad_norm"],
    "truestep.utilities.parameter_tying": ["find_shared_parameters", "set_shared_parameters"],
    "truestep.utilities.parsing": ["AttributeDict", "is_picklable"],
    "truestep.utilities.rank_zero": ["rank_zero_deprecation", "rank_zero_info", "rank_zero_only", "rank_zero_warn"],
    "truestep.utilities.throughput": ["measure_flops"],
    "truestep.utilities.warnings": ["disable_possible_user_warnings"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
