"""Run each program on Lightning and under `truestep run`, compare what they print, and time both.

A program's last line of output is its result, as JSON. The exit status is 1 if any fails or differs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHERS = {"Lightning": [sys.executable], "truestep": [sys.executable, "-m", "truestep", "run"]}
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "MPLBACKEND": "Agg",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


def run(launcher: list[str], program: Path) -> tuple[object, float, float]:
    """The program's result, and its process's seconds by the clock and on the CPU. It runs in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        began = os.times()
        done = subprocess.run(
            [*launcher, str(program)], cwd=folder, env=os.environ | SETTINGS, capture_output=True, text=True
        )
        _, _, user, system, seconds = (now - then for now, then in zip(os.times(), began, strict=True))
    try:
        done.check_returncode()
        return json.loads(done.stdout.rstrip().rpartition("\n")[2]), seconds, user + system
    except (subprocess.CalledProcessError, ValueError) as error:
        raise RuntimeError(f"{error}\n{done.stderr[-3000:]}") from None


def compare(program: Path, repeats: int) -> bool:
    """Print the program's row. The libraries take turns, and each is given its shortest time."""
    runs: dict[str, list[tuple[object, float, float]]] = {library: [] for library in LAUNCHERS}
    for library in repeats * list(LAUNCHERS):
        try:
            runs[library].append(run(LAUNCHERS[library], program))
        except RuntimeError as error:
            print(f"| {program.stem} | FAILS on {library} | | | | |\n{error}", flush=True)
            return False
    results = [result for each in runs.values() for result, *_ in each]
    same = all(result == results[0] for result in results)
    times = [f"{min(one[column] for one in each):.1f} s" for column in (1, 2) for each in runs.values()]
    print(f"| {program.stem} | {'same' if same else 'DIFFER'} | {' | '.join(times)} |", flush=True)
    if not same:
        for library, each in runs.items():
            print(f"{library}: {[result for result, *_ in each]}")
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra", nargs="*", type=Path, help="further programs")
    parser.add_argument("--only", default="", help="run the programs whose name has this text")
    parser.add_argument("--repeats", type=int, default=2, help="runs on each library; the first fills the caches")
    args = parser.parse_args()
    programs = sorted(Path(__file__).with_name("programs").glob("*.py")) + args.extra
    programs = [program.resolve() for program in programs if args.only in program.name]
    if not programs or args.repeats < 1:
        parser.error("there is nothing to run: check `--only` and `--repeats`")
    print("| Program | Numbers | Lightning | truestep | Lightning, CPU | truestep, CPU |\n|---|---|---|---|---|---|")
    outcomes = [compare(program, args.repeats) for program in programs]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
