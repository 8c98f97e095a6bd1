import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "gan.py"


def test_the_generator_learns_to_draw_the_digit_that_it_is_asked_for(capsys):
    runpy.run_path(str(EXAMPLE))["main"](epochs=30, out="gan")
    assert int(re.search(r"(\d+)% of the generated", capsys.readouterr().out)[1]) > 40  # Chance is 10.
    assert Path("gan/digits.png").read_bytes().startswith(b"\x89PNG")
    assert {"generator_loss", "discriminator_loss"} <= set(
        re.split(r"[,\s]", Path("gan/version_0/metrics.csv").read_text())
    )
