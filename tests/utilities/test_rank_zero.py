import subprocess
import sys


def test_a_level_chosen_before_the_first_use_is_kept():
    program = (
        "import logging, truestep; logging.getLogger('truestep').setLevel(logging.ERROR); "
        "from truestep.utilities import rank_zero_info; rank_zero_info('noise')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == ""
