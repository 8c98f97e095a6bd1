"""Arguments and hooks of Lightning 1.x that are gone, each with what takes its place."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from truestep.utilities.exceptions import InvalidArgument

F = TypeVar("F", bound=Callable[..., None])

_ARGUMENTS = {
    name: advice
    for names, advice in {
        "gpus auto_select_gpus": '`accelerator="gpu"` and `devices`',
        "num_processes": '`accelerator="cpu"` and `devices`',
        "tpu_cores ipus": "`accelerator` and `devices`, on a CPU or a GPU",
        "distributed_backend": "`strategy`",
        "checkpoint_callback": "`enable_checkpointing`, or `callbacks=[ModelCheckpoint(...)]`",
        "early_stop_callback": "`callbacks=[EarlyStopping(...)]`",
        "resume_from_checkpoint": "`trainer.fit(..., ckpt_path=...)`",
        "progress_bar_refresh_rate process_position": "`callbacks=[TQDMProgressBar(...)]`, or `enable_progress_bar`",
        "show_progress_bar": "`enable_progress_bar`",
        "weights_save_path": "`ModelCheckpoint(dirpath=...)`",
        "default_save_path": "`default_root_dir`",
        "amp_backend amp_level use_amp": '`precision="16-mixed"`',
        "replace_sampler_ddp": "`use_distributed_sampler`",
        "track_grad_norm": "`self.log_dict(grad_norm(self, 2))` in `on_before_optimizer_step`",
        "log_gpu_memory": "`callbacks=[DeviceStatsMonitor()]`",
        "flush_logs_every_n_steps log_save_interval": "the logger's own options",
        "row_log_interval": "`log_every_n_steps`",
        "reload_dataloaders_every_epoch": "`reload_dataloaders_every_n_epochs=1`",
        "multiple_trainloader_mode": "`CombinedLoader(loaders, mode=...)`",
        "terminate_on_nan": "`detect_anomaly=True`, or `EarlyStopping(check_finite=True)`",
        "prepare_data_per_node": "the attribute of that name on the module or datamodule",
        "automatic_optimization": "`self.automatic_optimization` in the module",
        "truncated_bptt_steps": "manual optimization, splitting the batch in `training_step`",
        "move_metrics_to_cpu": "nothing: logged values hold on to no graph",
        "max_nb_epochs": "`max_epochs`",
        "train_percent_check val_percent_check test_percent_check": "`limit_train_batches` and its kin",
        "overfit_pct": "`overfit_batches`",
    }.items()
    for name in names.split()
}
_KEEP_OUTPUTS = "`on_{}_epoch_end(self)`, keeping the steps' outputs in an attribute yourself"
_ALWAYS_REFUSED = {
    "training_epoch_end": _KEEP_OUTPUTS.format("train"),
    "validation_epoch_end": _KEEP_OUTPUTS.format("validation"),
    "test_epoch_end": _KEEP_OUTPUTS.format("test"),
    "configure_sharded_model": "`configure_model`",
}
_HOOKS = {
    "training_step_end": "the end of `training_step`",
    "validation_step_end": "the end of `validation_step`",
    "test_step_end": "the end of `test_step`",
    "on_epoch_start": "`on_train_epoch_start` or `on_validation_epoch_start`",
    "on_epoch_end": "`on_train_epoch_end` or `on_validation_epoch_end`",
    "on_batch_start": "`on_train_batch_start`",
    "on_batch_end": "`on_train_batch_end`",
    "on_pretrain_routine_start": "`on_fit_start`",
    "on_pretrain_routine_end": "`on_fit_start`",
    "on_init_start": "`setup`",
    "on_init_end": "`setup`",
    "on_keyboard_interrupt": "`on_exception`",
    "on_before_accelerator_backend_setup": "`setup`",
    "on_configure_sharded_model": "`setup`",
    "on_hpc_save": "`on_save_checkpoint`",
    "on_hpc_load": "`on_load_checkpoint`",
    "on_post_move_to_device": "`on_fit_start`",
    "get_progress_bar_dict": "`ProgressBar.get_metrics`",
    "tbptt_split_batch": "manual optimization",
}
_PARAMETERS = {
    "training_step": ("optimizer_idx", "hiddens", "dataloader_iter"),
    "on_train_batch_start": ("dataloader_idx", "unused"),
    "on_train_batch_end": ("dataloader_idx", "unused"),
    "on_train_epoch_end": ("outputs",),
    "on_predict_epoch_end": ("outputs", "results"),
    "on_before_optimizer_step": ("optimizer_idx", "opt_idx"),
    "optimizer_step": ("optimizer_idx",),
    "optimizer_zero_grad": ("optimizer_idx",),
    "lr_scheduler_step": ("optimizer_idx",),
    "configure_gradient_clipping": ("optimizer_idx",),
    "backward": ("optimizer", "optimizer_idx"),
}


def explains_keywords(init: F) -> F:
    """Make an unknown keyword say what replaced it, or what it resembles. The signature stays as it is."""
    known = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def checked(*args: Any, **kwargs: Any) -> None:
        for name in kwargs.keys() - known:
            close = " or ".join(f"`{other}`" for other in difflib.get_close_matches(name, known, 2))
            if name in _ARGUMENTS:
                raise InvalidArgument(f"`Trainer({name}=...)` is from Lightning 1.x. Use {_ARGUMENTS[name]}.")
            raise InvalidArgument(f"The Trainer has no argument `{name}`." + (f" Did you mean {close}?" * bool(close)))
        init(*args, **kwargs)

    return cast(F, checked)


def refuse_removed_hooks(owner: Any) -> None:
    """Refuse a module or callback with a hook that would never be called, or could not be."""
    kind = type(owner)
    for name, replacement in (_ALWAYS_REFUSED | _HOOKS).items():
        if callable(getattr(kind, name, None)) and (name in _ALWAYS_REFUSED or not _calls_itself(kind, name)):
            raise NotImplementedError(
                f"`{kind.__name__}.{name}` is a hook of Lightning 1.x, and would never be called. Use {replacement}."
            )
    for name, removed in _PARAMETERS.items():
        hook = getattr(kind, name, None)
        if not inspect.isfunction(hook) or hasattr(hook, "is_default_hook"):
            continue
        for parameter in inspect.signature(hook).parameters.values():
            if parameter.name in removed and parameter.default is parameter.empty:
                advice = " Several optimizers need `self.automatic_optimization = False`." * ("opt" in parameter.name)
                raise NotImplementedError(
                    f"`{kind.__name__}.{name}` takes `{parameter.name}`, which is never passed. Remove it.{advice}"
                )


def _calls_itself(kind: type, name: str) -> bool:
    """Whether another method uses this one, which is then the class's own business."""
    functions = (value for cls in kind.__mro__ for key, value in vars(cls).items() if key != name)
    return any(name in inspect.unwrap(f).__code__.co_names for f in functions if inspect.isfunction(f))
