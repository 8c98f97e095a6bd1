"""Pruning weights during training, with `torch.nn.utils.prune`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import prune

from truestep.callbacks.weight_averaging import WeightAveraging
from truestep.checkpoint.snapshot import detached
from truestep.checkpoint.weights import plain_keys
from truestep.core.callback import Callback
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer
    from truestep.engine.run import Run

Target = tuple[Module, str]

_METHODS = {
    "ln_structured": prune.LnStructured,
    "l1_unstructured": prune.L1Unstructured,
    "random_structured": prune.RandomStructured,
    "random_unstructured": prune.RandomUnstructured,
}


class ModelPruning(Callback):
    """Prunes `amount` of the remaining weights at the end of each epoch, or of each validation.

    `amount`, `apply_pruning` and `use_lottery_ticket_hypothesis` may be functions of the epoch. Checkpoints keep the
    masks, so a resumed run goes on with them even where the saved weights are plain.
    """

    PARAMETER_NAMES = ("weight", "bias")

    def __init__(
        self,
        pruning_fn: Callable[..., Any] | str,
        parameters_to_prune: Sequence[Target] = (),
        parameter_names: list[str] | None = None,
        use_global_unstructured: bool = True,
        amount: int | float | Callable[[int], int | float] = 0.5,
        apply_pruning: bool | Callable[[int], bool] = True,
        make_pruning_permanent: bool = True,
        use_lottery_ticket_hypothesis: bool | Callable[[int], bool] = True,
        resample_parameters: bool = False,
        pruning_dim: int | None = None,
        pruning_norm: int | None = None,
        verbose: int = 0,
        prune_on_train_epoch_end: bool = True,
    ) -> None:
        method: Any = _METHODS.get(pruning_fn.lower()) if isinstance(pruning_fn, str) else pruning_fn
        if not (isinstance(method, type) and issubclass(method, prune.BasePruningMethod)):
            raise InvalidArgument(
                f"`pruning_fn` is a BasePruningMethod or one of {list(_METHODS)}, not {pruning_fn!r}."
            )
        self._method: Any = method
        kind = getattr(method, "PRUNING_TYPE", None)
        self._options = {"dim": pruning_dim} if kind == "structured" else {}
        self._options |= {"n": pruning_norm} if issubclass(method, prune.LnStructured) else {}
        for option, argument in (("dim", "pruning_dim"), ("n", "pruning_norm")):
            if self._options.get(option, 0) is None:
                raise InvalidArgument(f"{method.__name__} needs `{argument}`, but received None.")
        if use_global_unstructured and kind != "unstructured":
            raise InvalidArgument(
                f"{method.__name__} is not unstructured, so it needs `use_global_unstructured=False`."
            )
        self._parameter_names = parameter_names or self.PARAMETER_NAMES
        if not set(self._parameter_names) <= set(self.PARAMETER_NAMES):
            raise InvalidArgument(f"`parameter_names` are among {self.PARAMETER_NAMES}, not {parameter_names!r}.")
        is_count, is_share = isinstance(amount, int) and amount >= 0, isinstance(amount, float) and 0 <= amount <= 1
        if not (is_count or is_share or callable(amount)):
            raise InvalidArgument(f"`amount` is a count, a share from 0 to 1 or a function, but received {amount!r}.")
        if verbose not in (0, 1, 2):
            raise InvalidArgument(f"`verbose` is 0, 1 or 2, but received {verbose!r}.")
        self.amount, self._apply_pruning, self._verbose = amount, apply_pruning, verbose
        self._use_global_unstructured, self._make_pruning_permanent = use_global_unstructured, make_pruning_permanent
        self._use_lottery_ticket_hypothesis, self._resample = use_lottery_ticket_hypothesis, resample_parameters
        self._prune_on_train_epoch_end = prune_on_train_epoch_end
        self._given = self._parameters_to_prune = parameters_to_prune
        self._run: Run | None = None
        self._tracked: dict[str, Target] = {}
        self._initial: dict[str, Tensor] = {}
        self._twins: dict[Module, Any] = {}
        """A copy of each layer, for `reset_parameters` to draw new values in."""
        self._handles: list[Any] = []
        self._pending: dict[str, Any] | None = None
        """Until the optimizers exist, the tensors to restore: `configure_optimizers` sees the model as it first did."""
        self._kept: tuple[Any, dict[str, Any]] | None = None
        """The run's frozen progress, and the tensors as they were at it."""

    @staticmethod
    def sanitize_parameters_to_prune(
        pl_module: LightningModule, parameters_to_prune: Sequence[Target] = (), parameter_names: Sequence[str] = ()
    ) -> Sequence[Target]:
        """The given pairs of module and name, checked; or if there are none, all parameters of these names."""
        modules = list(pl_module.modules())
        if not parameters_to_prune:
            names = parameter_names or ModelPruning.PARAMETER_NAMES
            return [(module, name) for name in names for module in modules if _values(module, name) is not None]
        for pair in parameters_to_prune:
            if not (isinstance(pair, Sequence) and len(pair) == 2 and pair[0] in modules) or _values(*pair) is None:
                raise InvalidArgument(
                    f"`parameters_to_prune` pairs a submodule with the name of its parameter, but received {pair!r}."
                )
        return parameters_to_prune

    def filter_parameters_to_prune(self, parameters_to_prune: Sequence[Target] = ()) -> Sequence[Target]:
        """Override it to choose among the parameters."""
        return parameters_to_prune

    def apply_pruning(self, amount: int | float) -> None:
        """Prune this count or share of the weights that remain."""
        targets, method = self._parameters_to_prune, self._method
        before = [_sparsity([target]) for target in targets] if self._verbose == 2 else []
        total = _sparsity(targets) if self._verbose else ""
        with _keeping_order(module for module, _ in targets):
            if self._use_global_unstructured:
                prune.global_unstructured(targets, method, amount=amount)
            else:
                for module, name in targets:
                    method.apply(module, name, amount=amount, **self._options)
        if self._verbose:
            rank_zero_info(f"Applied `{method.__name__}`. Pruned: {total} -> {_sparsity(targets)}")
        for (module, name), was in zip(targets, before, strict=False):
            rank_zero_info(f"`{module!r}.{name}` with amount={amount}. Pruned: {was} -> {_sparsity([(module, name)])}")

    @torch.no_grad()
    def apply_lottery_ticket_hypothesis(self) -> None:
        """Set the weights back to their initial values, or with `resample_parameters` to newly drawn ones."""
        for twin in self._twins.values():
            twin.reset_parameters()
        for key, initial in self._initial.items():
            module, name = self._tracked[key]
            _values(module, name).copy_(getattr(self._twins[module], name) if module in self._twins else initial)

    def make_pruning_permanent(self, module: Module) -> None:
        """Multiply the masks into the weights, and drop them."""
        for owner in module.modules():
            for name in _pruned_names(owner):
                _unprune(owner, name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        found = self.sanitize_parameters_to_prune(pl_module, self._given, self._parameter_names)
        self._parameters_to_prune = targets = [(owner, name) for owner, name in self.filter_parameters_to_prune(found)]
        paths = {module: f"{path}." * bool(path) for path, module in pl_module.named_modules()}
        pruned = [(module, name) for module in paths for name in _pruned_names(module)]
        self._tracked = plain_keys({paths[module] + name: (module, name) for module, name in (*targets, *pruned)})
        self.teardown(trainer, pl_module, stage)
        owners = {module for module, _ in self._tracked.values()}
        self._handles = [module.register_load_state_dict_pre_hook(_meet_saved_weights) for module in owners]
        if stage != "fit":
            return
        if any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks):
            raise MisconfigurationException(
                "An average of weights under different masks is not pruned. Prune in one fit, and average in another."
            )
        if not targets:
            raise MisconfigurationException("ModelPruning found nothing to prune. Make the layers in `__init__`.")
        self._run, self._pending, self._kept, self._initial, self._twins = trainer._run, {}, None, {}, {}
        if self._use_lottery_ticket_hypothesis:
            chosen = set(targets)
            self._initial = detached({key: _values(*pair) for key, pair in self._tracked.items() if pair in chosen})
            for module, _ in targets:
                if self._resample and hasattr(module, "reset_parameters") and module not in self._twins:
                    masked = {id(getattr(*pair)): getattr(*pair).detach().clone() for pair in pruned}
                    self._twins[module] = copy.deepcopy(module, masked)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self._handles:
            self._handles.pop().remove()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(hasattr(_values(*target), "device_mesh") for target in self._parameters_to_prune):
            raise MisconfigurationException("ModelPruning cannot prune sharded parameters. Use DDP or one device.")
        pending, self._pending = self._pending, None
        self._restore(pending or {})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._prune_on_train_epoch_end:
            self._prune(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._prune_on_train_epoch_end and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._prune(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._make_pruning_permanent:
            self._keep(trainer._run)
            self.make_pruning_permanent(pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._make_pruning_permanent:
            weights = checkpoint["state_dict"]
            _fold(weights, [key.removesuffix("_orig") for key in weights])

    _on_save_weights = on_save_checkpoint

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning's checkpoints have masks only among the weights.
        weights = checkpoint["state_dict"]
        masked = (key for key in self._tracked if f"{key}_mask" in weights)
        self._restore({key: {"values": weights[f"{key}_orig"], "mask": weights[f"{key}_mask"]} for key in masked})

    def state_dict(self) -> dict[str, Any]:
        kept = self._kept and self._run and self._kept[0] is self._run.frozen and self._kept[1]
        return {"tensors": kept or self._capture(), "initial": self._initial}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._initial = {key: state_dict["initial"].get(key, value) for key, value in self._initial.items()}
        self._restore(state_dict["tensors"])

    def _prune(self, trainer: Trainer) -> None:
        def now(setting: Any) -> Any:
            return setting(trainer.current_epoch) if callable(setting) else setting

        wanted, amount = now(self._apply_pruning), now(self.amount)
        if not wanted or not amount:
            return
        self._keep(trainer._run)
        self.apply_pruning(amount)
        if now(self._use_lottery_ticket_hypothesis):
            self.apply_lottery_ticket_hypothesis()
        if trainer.world_size > 1:  # Ranks may draw other masks, and may have begun with other weights.
            self._restore(trainer.strategy.broadcast(detached(self._capture())))

    def _keep(self, run: Run) -> None:
        """Set the tensors aside before a change that a resumed run makes again or leaves out."""
        if run.frozen is not None and (self._kept is None or self._kept[0] is not run.frozen):
            self._kept = run.frozen, detached(self._capture())

    def _capture(self) -> dict[str, Any]:
        tensors = {key: {"values": _values(*target).detach()} for key, target in self._tracked.items()}
        for key, (module, name) in self._tracked.items():
            if name in _pruned_names(module):
                # torch ranks weights by what the last forward pass used, which may be a step behind the values.
                tensors[key] |= {"mask": getattr(module, f"{name}_mask"), "used": getattr(module, name).detach()}
        return tensors

    def _restore(self, tensors: dict[str, Any]) -> None:
        if self._pending is not None:
            self._pending = tensors
            return
        if unknown := sorted(key for key in tensors.keys() - self._tracked.keys() if "mask" in tensors[key]):
            raise MisconfigurationException(f"The checkpoint has masks for {unknown}. Go on pruning those parameters.")
        for key in tensors.keys() & self._tracked.keys():
            (module, name), saved = self._tracked[key], tensors[key]
            if name in _pruned_names(module):
                _unprune(module, name)
            values = _values(module, name).detach().copy_(saved["values"])
            if "mask" in saved:
                with _keeping_order([module]):
                    prune.custom_from_mask(module, name, saved["mask"].to(values))
            if "used" in saved:
                setattr(module, name, saved["used"].to(values, copy=True))


def _pruned_names(module: Module) -> list[str]:
    return [
        hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, prune.BasePruningMethod)
    ]


def _values(module: Module, name: str) -> Any:
    """The parameter behind this name, pruned or not; None if there is none."""
    return module._parameters.get(f"{name}_orig" if name in _pruned_names(module) else name)


@contextmanager
def _keeping_order(modules: Iterable[Module]) -> Iterator[None]:
    """Undo torch's reordering of parameters: an optimizer's saved state is matched to them by position."""
    orders = {module: [name.removesuffix("_orig") for name in module._parameters] for module in modules}
    yield
    for module, order in orders.items():
        for name in order:
            key = name if name in module._parameters else f"{name}_orig"
            module._parameters[key] = module._parameters.pop(key)


def _unprune(module: Module, name: str) -> None:
    with _keeping_order([module]):
        prune.remove(module, name)


def _fold(weights: dict[str, Any], keys: Iterable[str]) -> None:
    """Replace the values and mask saved for each of these keys with their product."""
    for key in keys:
        if f"{key}_orig" in weights and f"{key}_mask" in weights:
            values = weights.pop(f"{key}_orig")
            weights[key] = weights.pop(f"{key}_mask").to(values) * values


def _meet_saved_weights(module: Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a layer load weights that were saved while it was pruned and now is not, or the other way round."""
    for name in _pruned_names(module):
        if prefix + name in weights:
            _unprune(module, name)
    _fold(weights, [prefix + name for name in module._parameters])


def _sparsity(targets: Sequence[Target]) -> str:
    size = sum(_values(*target).numel() for target in targets)
    masks = (getattr(module, f"{name}_mask") for module, name in targets if name in _pruned_names(module))
    zeros = sum(int((mask == 0).sum()) for mask in masks)
    return f"{zeros}/{size} ({zeros / max(size, 1):.2%})"
