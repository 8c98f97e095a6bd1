"""Freezing parts of a model, and thawing them as training goes on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from truestep.core.callback import Callback
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer

Modules = Module | Iterable["Modules"]


def multiplicative(epoch: int) -> float:
    """The default growth of the backbone's rate: it doubles each epoch."""
    return 2.0


class BaseFinetuning(Callback):
    """Override `freeze_before_training` and `finetune_function`.

    Checkpoints keep the optimizers' parameter groups and what is frozen, so a resumed run has both back.
    """

    def __init__(self) -> None:
        self._internal_optimizer_metadata: dict[int, list[dict[str, Any]]] = {}
        self._switches: dict[str, bool] = {}
        self._fitted: tuple[Trainer, LightningModule] | None = None
        self._live = False
        """Whether the fitted module and its optimizers are newer than the record of them."""

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        """Freeze what is not to train at first. Called before `configure_optimizers`."""
        raise NotImplementedError(f"{type(self).__name__} needs a `freeze_before_training` method.")

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer) -> None:
        """Thaw what is to train from this epoch on. Called for each optimizer when an epoch begins."""
        raise NotImplementedError(f"{type(self).__name__} needs a `finetune_function` method.")

    @staticmethod
    def flatten_modules(modules: Modules) -> list[Module]:
        """The leaves among `modules`, and the parents that hold parameters of their own."""
        if isinstance(modules, Module):
            return [module for module in modules.modules() if module._parameters or not module._modules]
        if isinstance(modules, str) or not isinstance(modules, Iterable):
            raise InvalidArgument(f"Expected a module or an iterable of modules, but received {modules!r}.")
        return [module for item in modules for module in BaseFinetuning.flatten_modules(item)]

    @staticmethod
    def filter_params(
        modules: Modules, train_bn: bool = True, requires_grad: bool = True
    ) -> Generator[Parameter, None, None]:
        """The parameters with this `requires_grad`; those of batch norms only with `train_bn`."""
        for module in BaseFinetuning.flatten_modules(modules):
            if train_bn or not isinstance(module, _BatchNorm):
                yield from (value for value in module.parameters(recurse=False) if value.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Modules) -> None:
        """Thaw the parameters, and let batch norms update their statistics."""
        for module in BaseFinetuning.flatten_modules(modules):
            _set_trainable(module, True)

    @staticmethod
    def freeze_module(module: Module) -> None:
        """Freeze the module's own parameters and statistics, not its children's."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Modules, train_bn: bool = True) -> None:
        """Freeze the modules. With `train_bn`, batch norms are made trainable instead."""
        for module in BaseFinetuning.flatten_modules(modules):
            _set_trainable(module, train_bn and isinstance(module, _BatchNorm))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Parameter]) -> list[Parameter]:
        """Those of `params` that the optimizer does not hold yet, once each."""
        held = {value for group in optimizer.param_groups for value in group["params"]}
        offered = dict.fromkeys(params)
        new = [value for value in offered if value not in held]
        if len(new) < len(offered):
            rank_zero_warn(
                f"{len(offered) - len(new)} of the parameters to add are in the optimizer already, and stay in their "
                "group. To avoid that, give it only those with `requires_grad` in `configure_optimizers`."
            )
        return new

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Modules,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """Thaw the modules into a new group, at `lr` or else at the first group's rate over `initial_denom_lr`."""
        modules = modules if isinstance(modules, Module) else list(modules)  # An iterator can be read only once.
        BaseFinetuning.make_trainable(modules)
        rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
        if params := BaseFinetuning.filter_on_optimizer(optimizer, BaseFinetuning.filter_params(modules, train_bn)):
            optimizer.add_param_group({"params": params, "lr": rate})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._record()
        self._live = False
        if stage == "fit" and self._fitted != (trainer, pl_module):
            self._internal_optimizer_metadata, self._switches = {}, {}
        self.freeze_before_training(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fitted, self._live = (trainer, pl_module), True
        self._rebuild()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            self.finetune_function(pl_module, trainer.current_epoch, optimizer)

    def state_dict(self) -> dict[str, Any]:
        self._record()
        return {"internal_optimizer_metadata": self._internal_optimizer_metadata, "switches": self._switches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._internal_optimizer_metadata = state_dict["internal_optimizer_metadata"]
        self._switches = state_dict.get("switches", {})
        self._rebuild()

    def _record(self) -> None:
        if not self._live or self._fitted is None:
            return
        trainer, module = self._fitted
        names = {value: _lasting(name) for name, value in module.named_parameters()}
        self._internal_optimizer_metadata = {
            index: [{**group, "params": [names.get(value) for value in group["params"]]} for group in held.param_groups]
            for index, held in enumerate(trainer.optimizers)
        }
        self._switches = {name: getattr(owner, switch) for name, (owner, switch) in _switches(module).items()}

    def _rebuild(self) -> None:
        """Give the optimizers the recorded groups, which their saved state needs, and freeze what was frozen."""
        if not self._live or self._fitted is None:
            return
        trainer, module = self._fitted
        named = {_lasting(name): value for name, value in module.named_parameters()}
        for index, optimizer in enumerate(trainer.optimizers):
            if not (saved := self._internal_optimizer_metadata.get(index)):
                continue
            groups = optimizer.param_groups
            own = set(named.values())
            foreign = (value for group in groups for value in group["params"] if value not in own)
            members = [[_parameter(name, named, foreign) for name in group["params"]] for group in saved]
            del groups[len(saved) :]
            for group, params in zip(groups, members, strict=False):
                group["params"][:] = params
            for group, params in list(zip(saved, members, strict=True))[len(groups) :]:
                # Lightning's checkpoints tell of the thaw only by the groups that it added.
                optimizer.add_param_group({**group, "params": [value.requires_grad_() for value in params]})
        for name, (owner, switch) in _switches(module).items():
            setattr(owner, switch, self._switches.get(name, getattr(owner, switch)))


class BackboneFinetuning(BaseFinetuning):
    """Keeps `pl_module.backbone` frozen until an epoch, then trains it at a rate that grows each epoch."""

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = multiplicative,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        super().__init__()
        if not isinstance(unfreeze_backbone_at_epoch, int) or unfreeze_backbone_at_epoch < 0:
            raise InvalidArgument(
                f"`unfreeze_backbone_at_epoch` is an int from 0, but received {unfreeze_backbone_at_epoch!r}."
            )
        self.unfreeze_backbone_at_epoch, self.lambda_func = unfreeze_backbone_at_epoch, lambda_func
        self.backbone_initial_ratio_lr, self.backbone_initial_lr = backbone_initial_ratio_lr, backbone_initial_lr
        self.should_align, self.initial_denom_lr, self.train_bn = should_align, initial_denom_lr, train_bn
        self.verbose, self.rounding = verbose, rounding
        self.previous_backbone_lr: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]
        super().load_state_dict(state_dict)

    def freeze_before_training(self, pl_module: LightningModule) -> None:
        if not isinstance(getattr(pl_module, "backbone", None), Module):
            raise MisconfigurationException(
                f"BackboneFinetuning needs a module at `self.backbone`, and {type(pl_module).__name__} has none."
            )
        self.freeze(pl_module.get_submodule("backbone"))

    def finetune_function(self, pl_module: LightningModule, epoch: int, optimizer: Optimizer) -> None:
        if epoch < self.unfreeze_backbone_at_epoch:
            return
        head_lr = optimizer.param_groups[0]["lr"]
        if epoch == self.unfreeze_backbone_at_epoch or self.previous_backbone_lr is None:
            given, backbone = self.backbone_initial_lr, pl_module.get_submodule("backbone")
            rate = head_lr * self.backbone_initial_ratio_lr if given is None else given
            self.unfreeze_and_add_param_group(backbone, optimizer, rate, self.initial_denom_lr, self.train_bn)
        else:
            rate = self.lambda_func(epoch + 1) * self.previous_backbone_lr
            optimizer.param_groups[-1]["lr"] = rate = min(rate, head_lr) if self.should_align else rate
        self.previous_backbone_lr = rate
        if self.verbose:
            rank_zero_info(f"Current lr: {round(head_lr, self.rounding)}, Backbone lr: {round(rate, self.rounding)}")


def _set_trainable(module: Module, on: bool) -> None:
    if isinstance(module, _BatchNorm):
        module.track_running_stats = on
    for parameter in module.parameters(recurse=False):
        parameter.requires_grad = on


def _lasting(name: str) -> str:
    """A name that neither compiling nor pruning changes."""
    return name.replace("_orig_mod.", "").removesuffix("_orig")


def _switches(module: Module) -> dict[str, tuple[Any, str]]:
    """Each flag that freezing sets: its owner and its attribute."""
    norms = {
        name: (norm, "track_running_stats") for name, norm in module.named_modules() if isinstance(norm, _BatchNorm)
    }
    weights = {name: (value, "requires_grad") for name, value in module.named_parameters()}
    return {_lasting(name): switch for name, switch in {**norms, **weights}.items()}


def _parameter(name: Any, named: dict[str, Parameter], foreign: Generator[Parameter, None, None]) -> Parameter:
    """The module's parameter of this name. One with no name is the optimizer's next from outside the module."""
    found = named.get(_lasting(name)) if isinstance(name, str) else next(foreign, None)
    if found is None:
        raise MisconfigurationException(f"Finetuning had the parameter {name!r} in a group, and this module lacks it.")
    return found
