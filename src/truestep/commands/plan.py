"""`truestep plan`: a script as far as its first `fit`, and then what that would do."""

import argparse
import functools
import os
import runpy
import sys
from typing import Any

from truestep.compat import install
from truestep.utilities.exceptions import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--plot FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--plot", metavar="FILE", help="also draw the schedule, as .png, .svg or .pdf")
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module, as for `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def main(args: argparse.Namespace) -> None:
    program = args.program[args.program[:1] == ["--"] :]
    if not program or not (args.module or os.path.exists(program[0])):
        raise InvalidArgument(f"Name a script that exists, or `-m` and a module, but received {program[:1]}.")
    plot = args.plot and os.path.abspath(args.plot)  # The script may change the directory.
    install()
    from truestep import Trainer

    def instead_of_fit(
        trainer: Trainer,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        trainer.ckpt_path = ckpt_path or trainer._chosen_ckpt_path
        forecast = trainer.plan(model, train_dataloaders, val_dataloaders, datamodule)
        print(forecast, flush=True)
        if plot:
            forecast.plot().savefig(plot)
        sys.stderr.flush()
        os._exit(0)  # An exception would run the script's `finally`, which may save untrained weights over real ones.

    Trainer.fit = functools.wraps(Trainer.fit)(instead_of_fit)  # type: ignore[method-assign, assignment]
    sys.argv, sys.dont_write_bytecode = program, True
    sys.path.insert(0, os.getcwd() if args.module else os.path.dirname(os.path.realpath(program[0])))
    if args.module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")
    raise InvalidArgument(f"{program[0]} ended without calling `Trainer.fit`, so there is nothing to plan.")
