"""Running one call in new processes, and bringing its outcome back to this one."""

from __future__ import annotations

import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.multiprocessing

from truestep.checkpoint import snapshot, trust
from truestep.checkpoint.progress import capture_log_positions
from truestep.engine.states import TrainerStatus
from truestep.runtime.distributed import DistributedRuntime
from truestep.runtime.job import end_with, share_cores
from truestep.utilities.exceptions import MisconfigurationException, SIGTERMException

if TYPE_CHECKING:
    from truestep import Trainer


def spawn(trainer: Trainer, call: Callable[..., Any], *args: Any) -> Any:
    """Run `call(trainer, *args)` in one process for each device, and give the first one's result."""
    run, runtime = trainer._run, trainer._run.runtime
    assert isinstance(runtime, DistributedRuntime) and runtime.start_method is not None
    forks = runtime.start_method == "fork"
    if forks and torch.cuda.is_initialized():
        raise MisconfigurationException(
            "CUDA is already in use in this process, so it cannot fork. Restart it, and leave tensors on the CPU until "
            '`fit`; or run a script with `strategy="ddp"`.'
        )
    address = {"MASTER_ADDR": runtime.cluster.main_address, "MASTER_PORT": str(runtime.cluster.main_port)}
    # As bytes, because multiprocessing would have the ranks share the memory of their weights.
    try:
        work = (trainer, call, args) if forks else pickle.dumps((trainer, call, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MisconfigurationException(
            f'This call cannot be sent to new processes: {error}. Use `strategy="ddp"` or `"ddp_fork"`, which need '
            "no pickling."
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        outcome = os.path.join(folder, "outcome.pt")
        arguments = (work, type(run.hooks), address, outcome, os.getpid())
        ranks = torch.multiprocessing.start_processes(
            _run_rank, arguments, len(runtime.devices), join=False, start_method=runtime.start_method
        )
        try:
            _wait_for(ranks)
        except BaseException:
            trainer.state.status = TrainerStatus.INTERRUPTED
            raise
        result, saved, progress = torch.load(outcome, "cpu", weights_only=False)
    if args[-1] is not None:  # A search leaves nothing but its result.
        return result
    trust.own_digests.update(progress["trusted"])
    for callback, folder in zip(run.callbacks, progress["folders"], strict=False):
        if folder is not None:
            callback.dirpath = folder
    if saved is not None:
        snapshot.restore_module(run, saved, "the first rank")
        for callback in run.callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
    for logger, position in zip(run.loggers, progress["logs"], strict=True):
        logger.adopt(position, progress["log_dir"] or "")
    run.clock.load_state_dict(progress["clock"])
    run.ledger.load_state_dict(progress["ledger"])
    run.metrics.load_state_dict(progress["metrics"], run.module)
    run.plan.max_epochs, run.ckpt_path, trainer.state = progress["max_epochs"], progress["ckpt_path"], progress["state"]
    return result


def _wait_for(ranks: Any) -> None:
    """Wait for the ranks. A signal to this process goes on to the first, and they end as it would have."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        # Ctrl-C reaches the ranks by itself at a terminal, and a second one would end them without saving.
        relay = lambda *_: os.kill(ranks.pids()[0], signal.SIGTERM)  # noqa: E731
        previous = {number: signal.signal(number, relay) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        while not ranks.join(grace_period=5):
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGINT):
            raise SIGTERMException(error.exit_code) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_rank(local_rank: int, work: Any, hooks: Any, address: dict[str, str], outcome: str, parent: int) -> None:
    end_with(parent)
    os.environ.update(address, LOCAL_RANK=str(local_rank))
    trainer, call, args = pickle.loads(work) if isinstance(work, bytes) else work
    run = trainer._run
    run.hooks = hooks(run)
    share_cores(len(run.runtime.devices))
    run.runtime.start_method = None
    run.runtime.take_rank()
    trainer.strategy.connect(run.module)
    result = call(trainer, *args)
    saved = None
    if (trainer.state.fn == "fit" or run.ckpt_path is not None) and args[-1] is None:
        states = {callback.state_key: callback.state_dict() for callback in run.callbacks}
        saved = {"state_dict": run.module.state_dict(), "callbacks": states}
    if local_rank == 0:
        progress = {
            "clock": run.clock.state_dict(),
            "ledger": run.ledger.state_dict(),
            "metrics": run.metrics.state_dict(),
            "logs": capture_log_positions(run),
            "log_dir": trainer.log_dir,
            "folders": [getattr(callback, "dirpath", None) for callback in run.callbacks],
            "trusted": trust.own_digests,
            "max_epochs": run.plan.max_epochs,
            "ckpt_path": run.ckpt_path,
            "state": trainer.state,
        }
        torch.save((result, saved, progress), outcome)
    run.runtime.barrier()
