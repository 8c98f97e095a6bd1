"""`truestep run`: Python, with Lightning's import names leading to truestep."""

import argparse
import os
import sys

from truestep.compat import install
from truestep.utilities.exceptions import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module, as for `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def main(args: argparse.Namespace) -> None:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise InvalidArgument("Name a program: `truestep run train.py` or `truestep run -m package.train`.")
    if not args.module and not os.path.exists(program[0]):
        raise InvalidArgument(f"There is no file {program[0]!r}. Give a script's path, or `-m` and a module's name.")
    install()
    # A fresh interpreter in this process: the program has Python's own `__main__`, tracebacks, signals and status.
    os.execv(sys.executable, [sys.executable, "-m" if args.module else "--", *program])
