from math import inf, nan

import pytest
import torch
from torch import nn

from tests.kit import Tally, halving, make_trainer, numbers, weight_in
from tests.requests.test_loss_weighting import Overstated
from truestep.callbacks import ModelCheckpoint, WeightAveraging
from truestep.plugins import MixedPrecision
from truestep.utilities.exceptions import InvalidArgument

pytestmark = pytest.mark.filterwarnings("ignore:.*is not finite")


def trained(values, *callbacks, model=None, **options):
    model = model or Tally()
    trainer = make_trainer(*callbacks, **{"max_epochs": 1, "on_nonfinite": "skip", **options})
    trainer.fit(model, numbers(values) if isinstance(values, list) else values)
    return model.w.item()


class WithClosure(Tally):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)


class Manual(Tally):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("kind", [Tally, WithClosure, Manual])
@pytest.mark.parametrize("bad", [nan, inf, -inf])
def test_a_bad_update_is_skipped_or_raised(kind, bad):
    model = kind()
    with pytest.warns(RuntimeWarning, match=r"step 1 \(epoch 0\) the gradient of w is not finite"):
        assert trained([1, bad, 4], model=model) == 5
    assert (model.global_step, len(model.rates)) == (3, 2)
    model = kind()
    with pytest.raises(FloatingPointError, match=r"step 1 \(epoch 0\) the gradient of w is not finite"):
        trained([1, bad, 4], model=model, on_nonfinite="raise")
    assert model.w == 1


@pytest.mark.parametrize("kind", [Tally, WithClosure])
def test_the_whole_window_goes_even_one_that_closes_late(kind):
    values = [nan, 1, 2, 4, 8, inf, nan]
    assert trained(Overstated(numbers(values)), model=kind(), accumulate_grad_batches=2) == 3


def test_a_skipped_update_moves_no_scheduler_momentum_or_average():
    assert trained([1, nan, 1], model=Tally(schedule=halving(interval="step"))) == 1.5
    assert trained([1, nan, nan, 2], WeightAveraging()) == (1 + 3) / 2
    model = Tally()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    assert trained([1, nan, 1], model=model) == 2.5


def test_clipping_does_not_hide_an_infinity():
    assert trained([inf, 9], gradient_clip_val=2, gradient_clip_algorithm="value") == 2


def test_the_first_bad_parameter_is_named_among_unused_empty_sparse_and_huge_ones():
    class Several(Tally):
        def __init__(self):
            super().__init__()
            self.unused, self.empty, self.huge = (nn.Parameter(torch.zeros(size)) for size in (1, 0, 4))
            self.table, self.after = nn.Embedding(3, 1, sparse=True), nn.Linear(1, 1)

        def training_step(self, batch, batch_idx):
            looked_up = self.table(torch.tensor([1, 1]))
            return self.empty.sum() + (self.huge * 1e30).sum() + (self.after(looked_up) * batch).sum() - self.w

    model = Several()
    with pytest.raises(FloatingPointError, match=r"step 1 .* of table\.weight is"):
        trained([1, nan], model=model, on_nonfinite="raise")
    assert model.w == 1


def scaler(**options):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))


def test_an_overflow_is_the_scalers_business_until_it_has_backed_off_to_one():
    model = Tally()
    with pytest.raises(FloatingPointError, match="step 4"):
        trained([nan, 1, nan, 1, nan], model=model, on_nonfinite="raise", plugins=scaler(init_scale=4))
    assert model.w == 2
    assert trained([nan, 1, nan, 1], plugins=scaler(init_scale=1)) == 2


def test_a_disabled_scaler_lets_nothing_through():
    assert trained([1, nan, 1], plugins=scaler(enabled=False)) == 2


def test_lbfgs_goes_back_when_a_later_evaluation_is_bad():
    model = Tally()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    # The first batch's loss has no gradient beyond 0.5, where the first move ends. The second's is least at -3.
    model.training_step = lambda batch, batch_idx: (model.w + 3) ** 2 if batch_idx else 2 * (0.5 - model.w).sqrt()
    assert trained([1], model=model) == 0
    assert trained([1, 1], model=model) == pytest.approx(-3)


def test_the_rescued_checkpoint_has_the_last_good_weights():
    with pytest.raises(FloatingPointError):
        trained([1, 2, nan], ModelCheckpoint(".", "rescued", save_on_exception=True), on_nonfinite="raise")
    assert weight_in("rescued.ckpt") == 3


def test_nothing_is_checked_by_default_and_other_words_are_refused():
    assert trained([1, inf], on_nonfinite=None) == inf
    with pytest.raises(InvalidArgument, match=r"'skip', 'raise'.*'warn'"):
        make_trainer(on_nonfinite="warn")
