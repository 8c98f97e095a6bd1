import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "one_cycle_swa.py"


def test_the_example_learns_the_digits_and_draws_both_pictures(capsys):
    runpy.run_path(str(EXAMPLE))["main"](epochs=5, out="pictures")
    assert float(re.search(r"3 epochs averaged, test accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 85
    for name in ("rate_finder.png", "one_cycle_swa.png"):
        assert Path("pictures", name).read_bytes().startswith(b"\x89PNG")
