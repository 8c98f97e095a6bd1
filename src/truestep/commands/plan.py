"""`truestep plan`: a script as far as its first `fit`, and then what that would do."""

import argparse
import functools
import inspect
import os
import runpy
import sys
import traceback
from typing import Any

from truestep.compat import install
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--plot FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--plot", metavar="FILE", help="also draw the schedule, as .png, .svg or .pdf")
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module, as for `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def main(args: argparse.Namespace) -> int:
    program = args.program[args.program[:1] == ["--"] :]
    if not program or not (args.module or os.path.exists(program[0])):
        raise InvalidArgument(f"Name a script that exists, or `-m` and a module, but received {program[:1]}.")
    plot = args.plot and os.path.abspath(args.plot)  # The script may change the directory.
    install()
    from truestep import Trainer

    fit = inspect.signature(Trainer.fit)

    @functools.wraps(Trainer.fit)
    def instead_of_fit(trainer: Trainer, *given: Any, **named: Any) -> None:
        arguments, status = fit.bind(trainer, *given, **named).arguments, 1
        try:
            trainer.ckpt_path = arguments.get("ckpt_path") or trainer._chosen_ckpt_path
            forecast = trainer.plan(*map(arguments.get, list(fit.parameters)[1:5]))  # type: ignore[arg-type]
            print(forecast)
            if plot:
                forecast.plot().savefig(plot)
            status = 0
        except MisconfigurationException as error:
            print(f"truestep plan: error: {error}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(status)  # An exception would run the script's `finally`, which may save over trained weights.

    Trainer.fit = instead_of_fit  # type: ignore[method-assign, assignment]
    sys.argv, sys.dont_write_bytecode = program, True
    sys.path.insert(0, os.getcwd() if args.module else os.path.dirname(os.path.realpath(program[0])))
    start = functools.partial(runpy.run_module, alter_sys=True) if args.module else runpy.run_path
    try:
        start(program[0], run_name="__main__")
    except Exception:  # The program's own error, which needs its traceback.
        traceback.print_exc()
        return 1
    raise InvalidArgument(f"{program[0]} ended without calling `Trainer.fit`, so there is nothing to plan.")
