"""However a program is interrupted, it ends as if it had not been."""

import pytest

from tests.resume.kit import inexact_notices
from tests.resume.program import LOADERS, draw, outcome


def differences(seed, root):
    c = draw(seed)
    with inexact_notices() as notices:
        whole, pieced = outcome(c, root / "whole", []), outcome(c, root / "pieced", c.cuts)
    if any(how.endswith("limit") for how, _, _ in c.cuts):
        # Winding up a cut epoch measures weights that the whole run never ranks, and they may earn a place.
        del whole["ranking"], whole["files"]
    found = {key: (value, pieced[key]) for key, value in whole.items() if value != pieced[key]}
    return found | ({"notices": notices} if notices else {})


@pytest.mark.parametrize("seed", range(2 * len(LOADERS)))
def test_interrupted_run_ends_like_the_whole_one(seed, tmp_path):
    assert differences(seed, tmp_path) == {}, draw(seed)
