import pytest

from tests.kit import Tally, make_trainer, ones
from truestep.callbacks import GradientAccumulationScheduler
from truestep.utilities.exceptions import InvalidArgument


def test_the_window_changes_by_epoch_and_the_estimate_knows():
    model, trainer = Tally(), make_trainer(GradientAccumulationScheduler({1: 4, 3: 3}), max_epochs=4)
    trainer.fit(model, ones(8), ones(1))
    assert (model.validated, trainer.estimated_stepping_batches) == ([8, 10, 12, 15], 15)
    assert model.w.item() == pytest.approx(15)


@pytest.mark.parametrize("scheduling", [{}, {-1: 2}, {0: 0}, {"1": 2}, {1: 2.5}, 4])
def test_a_bad_schedule_is_refused(scheduling):
    with pytest.raises(InvalidArgument, match="scheduling"):
        GradientAccumulationScheduler(scheduling)


def test_it_refuses_a_fixed_window_and_manual_optimization():
    model, scheduler = Tally(), GradientAccumulationScheduler({1: 2})
    with pytest.raises(InvalidArgument, match="not both"):
        make_trainer(scheduler, max_epochs=1, accumulate_grad_batches=2).fit(model, ones(1))
    model.automatic_optimization = False
    with pytest.raises(RuntimeError, match="manual"):
        make_trainer(scheduler, max_epochs=1).fit(model, ones(1))
