"""What the arguments of `self.log` mean in each hook."""

from typing import Any, NamedTuple

from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

_TRAINING_BATCH_HOOKS = {
    "training_step",
    "on_train_batch_start",
    "on_train_batch_end",
    "backward",
    "on_before_backward",
    "on_after_backward",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "optimizer_step",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "on_window_end",
}
_EVALUATION_BATCH_HOOKS = {
    hook.format(stage)
    for stage in ("validation", "test")
    for hook in ("{}_step", "on_{}_batch_start", "on_{}_batch_end")
}
_EPOCH_HOOKS = {
    f"on_{stage}_{when}" for stage in ("train", "validation", "test") for when in ("start", "epoch_start", "epoch_end")
}
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Settings(NamedTuple):
    """The arguments of one `self.log` call, with its hook's defaults filled in."""

    name: str
    on_step: bool
    on_epoch: bool
    logger: bool
    prog_bar: bool
    reduction: str
    keep_graph: bool
    sync: bool
    loader: int | None
    ranks: tuple[int, ...] | None = None
    """The ranks to reduce over, when not all."""
    on_window: bool = False

    def includes(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def resolve_settings(hook: str | None, name: str, loader: int | None, arguments: tuple[Any, ...]) -> Settings:
    prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, add_dataloader_idx, ranks, on_window = (
        arguments
    )
    call = f"`self.log({name!r})`"
    if not isinstance(name, str):
        raise InvalidArgument(f"{call}: the name must be a string. To log several values, use `self.log_dict`.")
    if "/dataloader_idx_" in name:
        raise InvalidArgument(f"{call}: leave `/dataloader_idx_` out of the name. It is added for you.")
    if hook in _EPOCH_HOOKS and (on_step or on_epoch is False):
        raise MisconfigurationException(f"{call} in `{hook}` has no step: leave `on_step` and `on_epoch` out.")
    if hook not in _TRAINING_BATCH_HOOKS | _EVALUATION_BATCH_HOOKS | _EPOCH_HOOKS:
        where = f"in `{hook}`" if hook else "outside the Trainer's hooks"
        raise MisconfigurationException(
            f"You can't call {call} {where}. Log in a training, validation or test step, or in a batch or epoch hook "
            "of those; or write to `self.logger.log_metrics` directly."
        )
    on_step = hook in _TRAINING_BATCH_HOOKS if on_step is None else bool(on_step)
    on_epoch = hook not in _TRAINING_BATCH_HOOKS if on_epoch is None else bool(on_epoch)
    if not on_step and not on_epoch:
        raise MisconfigurationException(f"{call} has both `on_step` and `on_epoch` off in `{hook}`. Turn one on.")
    if on_window and (hook not in _TRAINING_BATCH_HOOKS or not on_step):
        raise MisconfigurationException(f"{call}: `on_window` is for a value logged on each step of training.")
    reduction = _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
    if reduction is None:
        raise InvalidArgument(
            f"{call}: `reduce_fx` is mean, sum, max or min, but received {reduce_fx!r}. For another reduction, log a "
            "`torchmetrics.Metric`."
        )
    if loader is not None and add_dataloader_idx:
        name = f"{name}/dataloader_idx_{loader}"
    switches = (logger is not False, bool(prog_bar))
    return Settings(
        name,
        on_step,
        on_epoch,
        *switches,
        reduction,
        bool(enable_graph),
        bool(sync_dist),
        loader,
        ranks,
        bool(on_window),
    )
