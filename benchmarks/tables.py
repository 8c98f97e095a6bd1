"""Run benchmarks that print a Markdown table, and put each table into docs/performance.md.

python benchmarks/tables.py [checkpoints] [averaging] [resume] [ddp] [size]
"""

import subprocess
import sys
from pathlib import Path

import page

SCRIPTS = ("checkpoints", "averaging", "resume", "ddp", "size")

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(SCRIPTS):
        raise SystemExit(__doc__)
    for name in sys.argv[1:] or SCRIPTS:
        command = [sys.executable, Path(__file__).with_name(f"{name}.py")]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        page.publish(name, f"{printed.strip()}\n\n{page.machine('lightning')}")
