"""Setting up as `fit` would, in one process, and leaving no trace."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.optim import Optimizer

from truestep.data.combined import CombinedLoader
from truestep.data.feed import Feed
from truestep.engine.hooks import overrides
from truestep.engine.loading import HookOf, feed_for
from truestep.engine.states import TrainerFn
from truestep.preview.forecast import Forecast
from truestep.runtime.runtime import Runtime
from truestep.tuner.trial import before_any_call, search_prepared
from truestep.tuner.undo import keep_loader

if TYPE_CHECKING:
    from truestep import Trainer
    from truestep.engine.run import Run


class _FirstRank(Runtime):
    """The first of the ranks, with no other to launch or wait for. The module stays where it is."""

    data_size, mesh = 1, None

    def __init__(self, real: Any, undo: ExitStack) -> None:
        super().__init__(real.device, real.precision)
        self.world_size, self.data_size = real.world_size, real.data_size
        if type(real) is not Runtime and not dist.is_initialized():
            # A DistributedSampler or a device mesh needs a group, and torch has one that does not communicate.
            from torch.testing._internal.distributed.fake_pg import FakeStore

            undo.callback(setattr, sys, "excepthook", sys.excepthook)
            dist.init_process_group("fake", rank=0, world_size=real.world_size, store=FakeStore())
            undo.callback(dist.destroy_process_group)
        self.mesh = real.mesh or (real._make_mesh() if real.sharded else None)

    def start(self) -> None:
        pass

    def place(self, module: Any) -> None:
        pass

    def release(self, module: Any, optimizers: Any) -> None:
        pass


def _use_a_copy(run: Run) -> None:
    """Sharding a layer cannot be undone, so it is done to a copy of the module that shares its tensors."""
    module = run.module
    shared = [run.trainer, run.datamodule, *module.parameters(), *module.buffers()]
    run.trainer.strategy.connect(copy.deepcopy(module, {id(part): part for part in shared}))
    own = [kind for kind, source in run.sources.items() if isinstance(source, HookOf) and source.owner is module]
    run.sources.update(dict.fromkeys(own, HookOf(run.module)))


def plan_fit(trainer: Trainer, attach: Callable[[], None]) -> Forecast:
    """Forecast a fit of the module and data that `attach` connects."""
    real = trainer._run

    def forecast(trainer: Trainer) -> Forecast:
        run.plan.validate_at_end = real.plan.validate_at_end  # A search's run has it off.
        if run.plan.pass_limits["train"].off:
            run.feeds["train"] = Feed(CombinedLoader([], "max_size_cycle"), [0])
        feed_for(run, "train")
        if run.validates:
            feed_for(run, "val")  # An empty list of loaders turns validation off.
        run.plan.check_epoch_length(run.epoch_length or float("inf"), run.validates and bool(run.epoch_length))
        resumes = ["The run is shown from its start, not from a checkpoint."] if trainer._chosen_ckpt_path else []
        return Forecast(run, resumes)

    with before_any_call(trainer), ExitStack() as undo:
        run = trainer._run
        run.runtime = _FirstRank(real.runtime, undo)
        run.clock.load_state_dict(real.clock.state_dict())  # A second fit goes on counting.
        run.ledger.load_state_dict(real.ledger.state_dict())
        attach()
        if real.runtime.sharded and overrides(run.module, "configure_model"):
            _use_a_copy(run)
        for source in run.sources.values():
            for loader in () if isinstance(source, HookOf) else CombinedLoader(source).flattened:
                keep_loader(undo, loader)
        for optimizer in vars(run.module).values():
            for group in optimizer.param_groups if isinstance(optimizer, Optimizer) else ():
                undo.callback(group.update, dict(group))  # Making a scheduler sets its optimizer's rates.
                undo.callback(group.clear)
        result: Forecast = search_prepared(trainer, TrainerFn.FITTING, forecast)
    return result
