import pytest
import torch
from torch.optim import LBFGS, SGD
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from tests.kit import Tally, halving, make_trainer, numbers, ones, plateau
from truestep.utilities.exceptions import MisconfigurationException

FLAT, BY_EPOCH, BY_STEP = [1, 1, 1, 1], [1, 1, 0.5, 0.5], [1, 0.5, 0.25, 0.125]


def half(optimizer):
    return ExponentialLR(optimizer, 0.5)


def rates_with(form):
    class Model(Tally):
        def configure_optimizers(self):
            return form(SGD(self.parameters(), lr=1.0))

    model = Model()
    make_trainer(max_epochs=2).fit(model, ones(2), ones(1))
    return model.rates


@pytest.mark.parametrize(
    ("form", "rates"),
    [
        (lambda o: o, FLAT),
        (lambda o: [o], FLAT),
        (lambda o: (o,), FLAT),
        (lambda o: ([o], []), FLAT),
        (lambda o: {"optimizer": o}, FLAT),
        (lambda o: ([o], [half(o)]), BY_EPOCH),
        (lambda o: ([o], half(o)), BY_EPOCH),
        (lambda o: {"optimizer": o, "lr_scheduler": half(o)}, BY_EPOCH),
        (lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": half(o), "interval": "step"}}], BY_STEP),
        (lambda o: ([o], [half(o), {"scheduler": half(o), "interval": "step"}]), [1, 0.5, 0.125, 0.0625]),
        (lambda o: {"optimizer": o, "lr_scheduler": ReduceLROnPlateau(o), "monitor": "score"}, FLAT),
    ],
)
def test_return_forms(form, rates):
    assert rates_with(form) == rates


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda o: (o, half(o)), "two lists"),
        (lambda o: {"optimiser": o}, "two lists"),
        (lambda o: [o, o], "automatic_optimization = False"),
        (lambda o: ([o], [ReduceLROnPlateau(o)]), "monitor"),
        (lambda o: ([o], [{"interval": "step"}]), 'key "scheduler"'),
        (lambda o: ([o], [{"scheduler": half(o), "interval": "batch"}]), "'batch'"),
        (lambda o: ([o], [{"scheduler": half(o), "frequency": 0}]), "frequency"),
        (lambda o: ([o], [{"scheduler": half(o), "interval": "epoch", "frequency": "2 steps"}]), "contradicts"),
        (lambda o: ([o], [{"scheduler": half(o), "frequency": "9 tokens"}]), "count_tokens"),
        (lambda o: ([o], [half(SGD(o.param_groups))]), "not of an optimizer"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_forms_that_cannot_run(form, message):
    with pytest.raises((MisconfigurationException, RuntimeError), match=message):
        rates_with(form)


def test_a_key_in_the_wrong_dict_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="interval"):
        assert rates_with(lambda o: {"optimizer": o, "lr_scheduler": half(o), "interval": "step"}) == BY_EPOCH


def test_no_optimizer_runs_the_steps_and_changes_nothing():
    class Model(Tally):
        def configure_optimizers(self):
            return None

        def on_before_optimizer_step(self, optimizer):
            pass

    model = Model()
    with pytest.warns(UserWarning, match="no optimizer"):
        make_trainer(max_epochs=1).fit(model, ones(2))
    assert (len(model.seen), model.w.item()) == (2, 0)


@pytest.mark.parametrize(
    ("schedule", "batches", "options", "rates"),
    [
        (halving(interval="step", frequency=2), 8, {"max_epochs": 1, "accumulate_grad_batches": 2}, BY_EPOCH),
        (halving(interval="step"), 3, {"max_epochs": 2, "accumulate_grad_batches": 2}, BY_STEP),
        (halving(frequency=2), 1, {"max_epochs": 4}, BY_EPOCH),
        (plateau(), 1, {"max_epochs": 4, "check_val_every_n_epoch": 2}, FLAT),
        (plateau(patience=1, strict=False), 1, {"max_epochs": 9, "check_val_every_n_epoch": 3}, [1] * 9),
        (plateau(interval="step"), 6, {"max_epochs": 1, "val_check_interval": 3}, [1] * 6),
    ],
)
def test_rates(schedule, batches, options, rates):
    model = Tally(schedule=schedule)
    make_trainer(**options).fit(model, ones(batches), ones(1))
    assert model.rates == rates


@pytest.mark.parametrize(("interval", "rates"), [("step", [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]), ("epoch", [1] * 8)])
def test_a_plateau_takes_each_new_value_or_the_epochs_newest(interval, rates):
    model = Tally(score=lambda w: 0, schedule=plateau(interval=interval))
    make_trainer(max_epochs=2, val_check_interval=2).fit(model, ones(4), ones(1))
    assert model.rates == rates


def test_an_epoch_that_a_hook_ends_advances_the_schedule_once():
    class Quits(Tally):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    model = Quits(schedule=halving())
    make_trainer(max_epochs=3).fit(model, ones(4))
    assert model.rates == [1, 0.5, 0.25]


def test_a_later_fit_counts_its_schedulers_from_its_own_start():
    trainer, model = make_trainer(max_epochs=1), Tally(schedule=halving(interval="step", frequency=3))
    trainer.fit(Tally(), ones(7))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, ones(6))
    assert model.rates == [1, 1, 1, 0.5, 0.5, 0.5]


def test_optimizers_can_be_rebuilt_in_the_middle_of_a_run():
    class Rebuilds(Tally):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    model = Rebuilds(schedule=halving(interval="step"))
    make_trainer(max_epochs=2).fit(model, ones(2))
    assert model.rates == [1, 0.5, 1, 0.5]


@pytest.mark.parametrize("algorithm", [None, "norm", "value"])
def test_clipping_acts_on_the_windows_mean(algorithm):
    model = Tally()
    trainer = make_trainer(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=3, gradient_clip_algorithm=algorithm
    )
    trainer.fit(model, numbers([5, -1, 8]))
    assert model.w.item() == pytest.approx(2 + 3)


def test_lbfgs_gives_the_bits_of_a_plain_loop():
    class Fits(Tally):
        def training_step(self, batch, batch_idx):
            return (self(batch) - 3).pow(4).mean()

        def configure_optimizers(self):
            return LBFGS(self.parameters(), lr=0.1, max_iter=4)

    model, plain = Fits(), Fits()
    make_trainer(max_epochs=1).fit(model, numbers([1, 2]))
    optimizer = plain.configure_optimizers()
    for batch in numbers([1, 2]):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := plain.training_step(batch, 0)).backward()
            return loss

        optimizer.step(closure)
    assert model.w.item() == plain.w.item() != 0


def test_an_optimizer_step_that_drops_the_closure_is_refused():
    class Drops(Tally):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
            optimizer.step()

    with pytest.raises(MisconfigurationException, match="closure was never called"):
        make_trainer(max_epochs=1).fit(Drops(), ones(1))


class Pair(Tally):
    """Each of two optimizers raises its own weight by one in a batch."""

    def __init__(self):
        super().__init__()
        self.v, self.automatic_optimization = torch.nn.Parameter(torch.zeros(())), False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                assert self.w.requires_grad != self.v.requires_grad
                optimizer.zero_grad()
                optimizer.step(closure=lambda: self.manual_backward(-self.w - self.v))

    def configure_optimizers(self):
        optimizers = [SGD([self.w], lr=1.0), SGD([self.v], lr=1.0)]
        return optimizers, [half(optimizers[0])]


def test_manual_optimization_counts_each_step_and_steps_no_scheduler():
    model, trainer = Pair(), make_trainer(max_epochs=2)
    trainer.fit(model, ones(2))
    assert (model.w.item(), model.v.item(), trainer.global_step) == (4, 4, 8)
    assert model.w.requires_grad and model.v.requires_grad
    assert isinstance(model.optimizers()[0], SGD) and isinstance(model.lr_schedulers(), ExponentialLR)
    assert model.optimizers() == model.optimizers()


def test_an_optimizer_whose_step_hooks_are_blanked_does_not_count():
    class Uncounted(Pair):
        def on_train_start(self):
            second = self.optimizers()[1]
            second._on_before_step = second._on_after_step = lambda: None

    trainer = make_trainer(max_epochs=1)
    trainer.fit(Uncounted(), ones(3))
    assert trainer.global_step == 3


@pytest.mark.parametrize("option", ["gradient_clip_val", "accumulate_grad_batches"])
def test_manual_optimization_refuses_options_that_would_do_nothing(option):
    with pytest.raises(MisconfigurationException, match=option):
        make_trainer(max_epochs=1, **{option: 2}).fit(Pair(), ones(1))
