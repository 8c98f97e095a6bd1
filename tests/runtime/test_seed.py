import os
import random

import lightning.pytorch as lightning
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function as their_worker_init

from truestep import seed_everything
from truestep.runtime.seed import isolate_rng, pl_worker_init_function, reset_seed
from truestep.utilities.exceptions import InvalidArgument


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_streams_are_lightnings_in_the_process_and_in_workers():
    def streams(seed, init_worker):
        assert seed(5, verbose=False) == 5
        found = [draws()]
        for worker, rank in [(0, 0), (1, 0), (0, 1)]:
            torch.manual_seed(1234 + worker)
            init_worker(worker, rank)
            found.append(draws())
        return found

    ours = streams(seed_everything, pl_worker_init_function)
    assert ours == streams(lightning.seed_everything, their_worker_init) and len(set(ours)) == 4


def test_the_seed_is_kept_in_the_environment():
    seed_everything(9, workers=True)
    first = draws()
    reset_seed()
    assert (draws(), os.environ["PL_SEED_WORKERS"], seed_everything()) == (first, "1", 9)


def test_isolate_rng_gives_the_states_back():
    with isolate_rng():
        inside = draws()
    assert draws() == inside


@pytest.mark.parametrize("seed", [-1, 2**32, "seven"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(InvalidArgument, match=str(seed)):
        seed_everything(seed)
