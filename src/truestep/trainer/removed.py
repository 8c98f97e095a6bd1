"""What a program may have written that would never run: Lightning 1.x's arguments and hooks, and private methods."""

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
    "training_step": ("optimizer_idx", "hiddens"),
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

# Lightning calls these inner methods of each class, and truestep does not.
NEVER_CALLED = {
    kind: set(names.split())
    for kind, names in {
        "Trainer": "_active_loop _evaluation_loop _fit_impl _predict_impl _results _run _run_sanity_check _run_stage "
        "_teardown _test_impl _validate_impl",
        "HyperparametersMixin": "_to_hparams_dict",
        "LightningModule": "_apply_batch_transfer_handler _call_batch_hook _on_before_batch_transfer "
        "_log_dict_through_fabric _verify_is_manual_optimization",
        "Callback": "_legacy_state_key",
        "ModelCheckpoint": "_find_last_checkpoints _format_checkpoint_name _get_metric_interpolated_filepath_name "
        "_link_checkpoint _monitor_candidates _save_last_checkpoint _save_monitor_checkpoint _save_topk_checkpoint "
        "_save_none_monitor_checkpoint _should_remove_checkpoint _should_save_on_exception "
        "_should_skip_saving_checkpoint _update_best_and_save",
        "EarlyStopping": "_improvement_message _log_info _should_skip_check _validate_condition_metric",
        "LearningRateMonitor": "_add_prefix _add_suffix _check_duplicates_and_update_name _duplicate_param_group_names "
        "_extract_lr _extract_momentum _extract_stats _extract_weight_decay _find_names_from_optimizers "
        "_find_names_from_schedulers _get_optimizer_stats _remap_keys",
        "ModelSummary": "_summary",
        "Timer": "_check_time_remaining",
        "TQDMProgressBar": "_resolve_refresh_rate _should_update",
        "RichProgressBar": "_add_task _get_train_description _init_progress _initialize_train_progress_bar_id "
        "_reset_progress_bar_ids _stop_progress _update _update_metrics",
        "DeviceStatsMonitor": "_get_and_log_device_stats",
        "BaseFinetuning": "_apply_mapping_to_param_groups _store",
        "ModelPruning": "_apply_global_pruning _apply_local_pruning _copy_param _create_pruning_fn _get_pruned_stats "
        "_is_pruning_method _log_sparsity_stats _make_pruning_permanent_on_state_dict _resolve_global_kwargs "
        "_run_pruning _wrap_pruning_fn",
        "SpikeDetection": "_check_atol _check_rtol _handle_spike _is_better _is_spike _update_stats",
        "StochasticWeightAveraging": "_clear_schedulers _load_average_model_state pl_module_contains_batch_norm "
        "reset_batch_norm_and_save_state reset_momenta swa_end transfer_weights update_parameters",
        "WeightAveraging": "_copy_average_to_current _swap_models",
        "ThroughputMonitor": "_compute _start _update",
        "TensorBoardLogger": "_sanitize_params",
        "CometLogger": "_create_experiment",
        "Profiler": "_prepare_filename _prepare_streams _rank_zero_info _stats_to_str",
        "SimpleProfiler": "_make_report _make_report_extended",
        "AdvancedProfiler": "_dump_stats",
        "PyTorchProfiler": "_cache_functions_events _create_profiler _create_profilers _default_activities "
        "_default_schedule _delete_profilers _init_kineto _should_override_schedule _total_steps",
        "LightningCLI": "_add_instantiators _add_subcommands _dump_config _prepare_subcommand_parser "
        "_parse_ckpt_path _setup_parser_kwargs",
        "Strategy": "_configure_launcher _determine_device_ids _enable_model_averaging _get_process_group_backend "
        "_register_ddp_hooks _reset_optimizers_and_schedulers _setup_distributed _setup_model "
        "_setup_model_and_optimizers _setup_optimizer",
        "Precision": "_after_closure _clip_gradients _wrap_closure",
        "AsyncCheckpointIO": "_ensure_setup",
    }.items()
}
_OWN_MODULES = ("truestep.", "lightning.", "pytorch_lightning.")  # Under the switch, classes go by Lightning's paths.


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
        refuse_private_overrides(args[0])
        init(*args, **kwargs)

    return cast(F, checked)


def refuse_removed_hooks(owner: Any) -> None:
    """Refuse a module or callback with a hook that would never be called, or could not be."""
    refuse_private_overrides(owner)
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


def refuse_private_overrides(owner: Any) -> None:
    """Refuse an object whose class overrides a private method of Lightning's that would never be called."""
    classes = type(owner).__mro__
    own = [cls for cls in classes if cls.__module__.startswith(_OWN_MODULES)]
    private = {name for cls in own for name in NEVER_CALLED.get(cls.__name__, ())}
    for cls in classes:
        if cls not in own and (overridden := sorted(private.intersection(vars(cls)))):
            raise NotImplementedError(
                f"`{cls.__name__}` overrides {overridden}, which only Lightning's own code calls, never truestep's. "
                "Move that code to a public hook or method."
            )


def _calls_itself(kind: type, name: str) -> bool:
    """Whether another method uses this one, which is then the class's own business."""
    functions = (value for cls in kind.__mro__ for key, value in vars(cls).items() if key != name)
    return any(name in inspect.unwrap(f).__code__.co_names for f in functions if inspect.isfunction(f))
