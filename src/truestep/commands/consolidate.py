"""`truestep consolidate`: a sharded checkpoint as one file."""

import argparse
import pickle

from truestep.checkpoint import storage
from truestep.utilities.cloud_io import locate
from truestep.utilities.exceptions import InvalidArgument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the sharded checkpoint")
    parser.add_argument("output", nargs="?", help="the file to write (default: FOLDER.consolidated)")
    parser.add_argument("--output_file", "--output-file", "-o", dest="named_output", help="the same, as an option")
    parser.add_argument("--trust", action="store_true", help="let the checkpoint run code, to load its own objects")


def main(args: argparse.Namespace) -> None:
    """The whole checkpoint has to fit in this machine's memory."""
    folder = args.folder.rstrip("/")
    target = args.output or args.named_output or f"{folder}.consolidated"
    if not storage.is_folder(folder):
        filesystem, inner = locate(folder)
        found = "already one file" if filesystem.isfile(inner) else "not there, or lacks that file"
        raise InvalidArgument(
            f"{folder} is no sharded checkpoint, which is a folder with a {storage.META}: it is {found}."
        )
    if storage.exists(target):
        raise FileExistsError(f"{target} exists. Remove it, or name another file.")
    try:
        checkpoint = storage.load(folder, weights_only=not args.trust)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise InvalidArgument(str(error).replace("`weights_only=False`", "--trust")) from None
    storage.save(checkpoint, target)
    print(f"Wrote {target}")
