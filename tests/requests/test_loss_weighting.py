import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Rows, Tally, make_trainer, numbers
from tests.requests.program import Speller, in_large_batches, ragged
from tests.resume.kit import weights
from truestep.callbacks import LambdaCallback, WeightAveraging
from truestep.plugins import MixedPrecision
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def batches(*lists):
    return Sized([batch and torch.tensor(batch, dtype=torch.float32) for batch in lists])


def trained(data, *callbacks, model=None, **options):
    model = model or Tally()
    settings = {"max_epochs": 1, "accumulate_grad_batches": 3, "loss_weighting": "samples", **options}
    make_trainer(*callbacks, **settings).fit(model, data)
    return model.w.item()


class WithClosure(Speller):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.step(closure=optimizer_closure)


class Unsized:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Sized(Unsized):
    def __len__(self):
        return len(self.loader)


class Overstated(Unsized):
    def __len__(self):
        return 100


def scaled(scale=256.0):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
    return {"plugins": plugin}


@pytest.mark.parametrize("kind", [Speller, WithClosure])
@pytest.mark.parametrize("wrap", [lambda loader: loader, Unsized, Overstated], ids=["sized", "stream", "late"])
@pytest.mark.parametrize("window", [3, 4, 5])
def test_a_window_is_one_large_batch_of_its_tokens(kind, wrap, window):
    model, rows = kind(), Rows()
    options = {"loss_weighting": "tokens", "accumulate_grad_batches": window, "log_every_n_steps": 1}
    make_trainer(max_epochs=2, logger=rows, **options).fit(model, wrap(DataLoader(ragged())))
    expected, losses = in_large_batches(ragged().split(window) * 2)
    assert weights(model) == pytest.approx(expected, abs=1e-5)
    assert [loss for _, loss in rows.of("loss")] == pytest.approx(losses, abs=1e-5)


def test_samples_weigh_by_their_number_and_the_default_by_batches():
    data = batches([1], [2, 2, 2], [7, 7], [3, 3, 3], [11])
    assert trained(data) == pytest.approx(21 / 6 + 20 / 4)
    assert trained(data, loss_weighting="batches") == pytest.approx(10 / 3 + 14 / 2)


def test_equal_batches_give_the_bits_of_the_default():
    data = numbers([0.1, 0.7, 0.3, 1.9, 2.3, 0.2, 0.9, 1.1], 2)
    assert trained(data, accumulate_grad_batches=2) == trained(
        data, accumulate_grad_batches=2, loss_weighting="batches"
    )


def test_the_module_may_count_its_samples():
    model = Tally()
    model.count_samples = lambda batch: int(batch[0])
    assert trained(batches([1], [2], [3]), model=model) == pytest.approx(14 / 6)


def test_a_step_that_returns_none_counts_as_zero_and_a_missing_batch_has_no_samples():
    model = Tally()
    model.training_step = lambda batch, batch_idx: None if batch_idx == 1 else -model(batch).mean()
    with pytest.warns(UserWarning, match="returned None"):
        assert trained(batches([6], [9, 9, 9], [3, 3]), model=model) == pytest.approx(12 / 6)
    with pytest.warns(UserWarning, match="gave None"):
        assert trained(batches([6], None, [3, 3], [1], [2, 2, 2], None)) == pytest.approx(12 / 3 + 7 / 4)


def test_a_window_without_tokens_changes_nothing():
    model = Speller()
    make_trainer(max_epochs=1, loss_weighting="tokens", accumulate_grad_batches=2).fit(
        model, DataLoader(ragged((3, 2, 0, 0, 1)))
    )
    rows = ragged((3, 2, 0, 0, 1))
    assert weights(model) == pytest.approx(in_large_batches([rows[:2], rows[4:]])[0], abs=1e-6)


def test_a_window_that_is_cut_short_is_the_mean_of_what_it_holds():
    data = batches([1], [5, 5, 5], [100])
    stop = LambdaCallback(on_train_batch_end=lambda trainer, *rest: setattr(trainer, "should_stop", rest[-1] == 1))
    assert trained(data, stop) == pytest.approx(4)
    model = Tally()
    model.on_train_batch_start = lambda batch, batch_idx: -1 if batch_idx == 2 else None
    assert trained(data, model=model) == pytest.approx(4)


def test_clipping_hooks_and_averaging_see_the_true_mean():
    seen, data = [], batches([1], [5, 5, 5], [2, 2], [8, 8, 8, 8])
    watch = LambdaCallback(on_before_optimizer_step=lambda _, model, optimizer: seen.append(model.w.grad.item()))
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 5}
    assert trained(data, watch, WeightAveraging(), **options) == pytest.approx((4 + 9) / 2)
    assert seen == pytest.approx([-4, -6])


def test_under_the_loss_scaler():
    assert trained(batches([1], [2, 2, 2], [7, 7], [3]), **scaled()) == pytest.approx(21 / 6 + 3)


def test_a_tiny_first_batch_does_not_overflow_16_bit_gradients():
    model = Tally()
    model.training_step = lambda batch, batch_idx: -(model.w.half() * batch.half().mean()).float()
    data = batches([1] * 2000, [1] * 2000, [1], [1] * 2000)
    assert trained(data, model=model, accumulate_grad_batches=2, **scaled()) == pytest.approx(2, abs=0.01)


def test_lbfgs_evaluates_a_weighted_batch_as_it_does_a_plain_one():
    def run(loss_weighting):
        model = Speller()
        model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), max_iter=3)
        make_trainer(max_epochs=1, loss_weighting=loss_weighting).fit(model, DataLoader(ragged((3, 5, 2, 6)), 2))
        return weights(model)

    assert run("tokens") == run("batches") != weights(Speller())


def test_what_cannot_be_weighted_is_refused():
    with pytest.raises(InvalidArgument, match=r"'batches', 'samples', 'tokens'.*'token'"):
        make_trainer(loss_weighting="token")
    with pytest.raises(MisconfigurationException, match="count_tokens"):
        trained(batches([1]), loss_weighting="tokens")
    with pytest.raises(MisconfigurationException, match="count_samples"):
        trained(Sized(["text"]))
    model = Tally()
    model.automatic_optimization = False
    with pytest.raises(MisconfigurationException, match=r"loss_weighting.*manual"):
        trained(batches([1]), model=model, accumulate_grad_batches=1)
