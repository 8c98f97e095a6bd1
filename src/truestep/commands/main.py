"""`truestep COMMAND ...`.

Each command is the module of its name in this package, with `add_arguments(parser)` and `main(args)`, which may
return an exit status. Only the chosen one is imported.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from truestep.utilities.exceptions import MisconfigurationException
from truestep.version import __version__

COMMANDS = {
    "consolidate": "turn a sharded checkpoint into one file",
    "inspect": "say what a checkpoint holds, without running code from it",
    "plan": "show the schedule of a script's first fit, without training",
    "report": "draw the logs of one or more runs on one HTML page",
    "run": "run a program written for Lightning on truestep, unchanged",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. Bad input gets one line on stderr, with no traceback."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="truestep", description="Train PyTorch models written for Lightning.")
    parser.add_argument("--version", action="version", version=f"truestep {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = import_module(f"truestep.commands.{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return module.main(args) or 0
    except (MisconfigurationException, OSError, ValueError) as error:
        print(f"truestep {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
