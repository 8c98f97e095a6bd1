"""Reading what `configure_optimizers` returns."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from truestep.engine.hooks import overrides
from truestep.schedule.cadence import Cadence, parse_cadence
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep.engine.run import Run

_FORMS = (
    'It may return an optimizer; a list of them; two lists, of optimizers and of schedulers; a dict with "optimizer" '
    'and perhaps "lr_scheduler"; a list of such dicts; or None.'
)


@dataclass
class LRSchedulerConfig:
    """A scheduler, and when it steps: every `frequency` of its `interval`, "step", "epoch" or "validation"."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int | str = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    @property
    def cadence(self) -> Cadence:
        """Steps count only where the update was applied."""
        if type(self.frequency) is int:
            return Cadence(self.frequency, "updates" if self.interval == "step" else f"{self.interval}s")
        cadence = parse_cadence(self.frequency, "frequency", f"{self.interval}s")
        return Cadence(cadence.size, "updates") if cadence.unit == "steps" else cadence


class _NoOptimizer(Optimizer):
    """Stands in when `configure_optimizers` returns None."""

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})

    def step(self, closure: Any = None) -> Any:
        return closure() if closure else None


def configure_optimizers(run: Run) -> None:
    """Ask the module for its optimizers and schedulers, and check that they can be run."""
    returned = run.hooks.call_module("configure_optimizers")
    if returned is None:
        rank_zero_warn("`configure_optimizers` returned None, so this fit runs with no optimizer.")
        returned = _NoOptimizer()
    optimizers, schedulers = _split(returned)
    automatic = run.module.automatic_optimization
    if automatic and len(optimizers) != 1:
        raise RuntimeError(
            f"`configure_optimizers` returned {len(optimizers)} optimizers, but automatic optimization takes one. "
            "Set `self.automatic_optimization = False`, and step `self.optimizers()` in `training_step`."
        )
    if run.runtime.precision.scaler and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise MisconfigurationException('LBFGS cannot run under loss scaling. Use `precision="bf16-mixed"` or 32.')
    run.optimizers, run.wrappers = optimizers, []
    run.schedulers = [_scheduler_config(run, given, monitor) for given, monitor in schedulers]


def _split(returned: Any) -> tuple[list[Any], list[tuple[Any, str | None]]]:
    """The optimizers, and each scheduler with the monitor that was given beside it."""
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    schedulers: list[tuple[Any, str | None]] = []
    if len(items) == 2 and isinstance(items[0], list | tuple):
        optimizers = list(items[0])
        schedulers = [
            (given, None)
            for given in (items[1] if isinstance(items[1], list | tuple) else items[1:])
            if given is not None
        ]
    elif all(isinstance(item, dict) for item in items):
        optimizers = [item.get("optimizer") for item in items]
        for item in items:
            _warn_of_unknown(item, {"optimizer", "lr_scheduler", "monitor"}, "an optimizer's")
            if item.get("lr_scheduler") is not None:
                schedulers.append((item["lr_scheduler"], item.get("monitor")))
    else:
        optimizers = items
    if not all(hasattr(optimizer, "step") and hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise MisconfigurationException(f"`configure_optimizers` returned {returned!r}. {_FORMS}")
    return optimizers, schedulers


def _scheduler_config(run: Run, given: Any, monitor: str | None) -> LRSchedulerConfig:
    options = dict(given) if isinstance(given, dict) else {"scheduler": given}
    known = {field.name for field in fields(LRSchedulerConfig)}
    if "scheduler" not in options:
        raise MisconfigurationException(f'A scheduler\'s dict needs the key "scheduler", but has {list(options)}.')
    _warn_of_unknown(options, known, "a scheduler's")
    defaults = {"monitor": monitor, "reduce_on_plateau": isinstance(options["scheduler"], ReduceLROnPlateau)}
    config = LRSchedulerConfig(**{**defaults, **{key: options[key] for key in known & set(options)}})
    scheduler, kind = config.scheduler, type(config.scheduler).__name__
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise InvalidArgument(f"The scheduler {kind} needs `state_dict` and `load_state_dict`, to be checkpointed.")
    if not any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in run.optimizers):
        raise MisconfigurationException(f"The scheduler {kind} is not of an optimizer that was returned with it.")
    if not run.module.automatic_optimization:
        if ignored := sorted(options.keys() & {"interval", "frequency", "monitor", "strict"}):
            rank_zero_warn(f"In manual optimization you step schedulers yourself, so {ignored} have no effect.")
        return config
    if config.interval not in ("step", "epoch", "validation"):
        raise InvalidArgument(f'A scheduler\'s "interval" is "step", "epoch" or "validation", not {config.interval!r}.')
    if config.interval == "validation" and (isinstance(config.frequency, str) or not run.can_validate):
        raise InvalidArgument(f'{kind} steps by "validation", which needs validation data and a whole "frequency".')
    cadence = parse_cadence(config.frequency, "frequency", f"{config.interval}s")
    if isinstance(config.frequency, str):
        if "interval" in options and (cadence.unit == "epochs") != (config.interval == "epoch"):
            raise InvalidArgument(f'"frequency": {config.frequency!r} contradicts "interval": {config.interval!r}.')
        config.interval = "epoch" if cadence.unit == "epochs" else "step"
    run.require_unit(cadence.unit, f"The scheduler {kind}")
    if config.reduce_on_plateau and config.monitor is None:
        raise MisconfigurationException(
            f'{kind} needs a value to watch: return {{"optimizer": ..., "lr_scheduler": {{"scheduler": ..., '
            '"monitor": "val_loss"}}.'
        )
    if not isinstance(scheduler, LRScheduler) and not overrides(run.module, "lr_scheduler_step"):
        raise MisconfigurationException(
            f"{kind} is not a torch `LRScheduler`. Override `lr_scheduler_step` to say how it is stepped."
        )
    return config


def _warn_of_unknown(options: dict[str, Any], known: set[str], whose: str) -> None:
    if unknown := sorted(options.keys() - known):
        rank_zero_warn(f"{unknown} mean nothing in {whose} dict, which takes {sorted(known)}.", category=RuntimeWarning)
