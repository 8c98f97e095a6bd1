import math

import pytest
import torch

from tests.kit import kit_for, make_trainer, ones
from tests.tuner.subjects import Bowl
from truestep.callbacks import EMAWeightAveraging, LearningRateFinder, StochasticWeightAveraging
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def search(model, *data, trainer=None, **options):
    return Tuner(trainer or make_trainer(max_epochs=1)).lr_find(model, *data, **options)


def test_tune_trains_from_its_first_step_and_never_validates():
    class Validated(Bowl):
        def validation_step(self, batch, batch_idx):
            raise AssertionError

    model, trainer = Validated(), make_trainer(auto_lr_find=True, limit_train_batches=1, max_epochs=1)
    result = trainer.tune(model, train_dataloaders=ones(4), val_dataloaders=ones(4))
    assert len(model.rates) == 100 and list(result) == ["lr_find"] and model.lr == result["lr_find"].suggestion()
    assert (model.w.item(), trainer.global_step, trainer.current_epoch, trainer.max_epochs) == (0, 0, 0, 1)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize(("mode", "rates"), [("exponential", [0.001, 0.01, 0.1]), ("linear", [0.001, 0.0505, 0.1])])
def test_results_are_the_rates_used_and_the_smoothed_losses(mode, rates, window):
    model, trainer = Bowl(rows=8), make_trainer(max_epochs=1, accumulate_grad_batches=window)
    results = search(model, trainer=trainer, min_lr=1e-3, max_lr=0.1, num_training=3, mode=mode).results
    losses = [math.prod((1 - 2 * rate) ** 2 for rate in rates[:step]) for step in range(3)]
    weights = [[0.98**age for age in reversed(range(step + 1))] for step in range(3)]
    smoothed = [sum(w * loss for w, loss in zip(row, losses, strict=False)) / sum(row) for row in weights]
    assert results == {"lr": pytest.approx(rates), "loss": pytest.approx(smoothed)} and model.rates == results["lr"]


def test_divergence_ends_the_search():
    finder = search(Bowl(), min_lr=1e-4, max_lr=1000)
    rates, losses = finder.results["lr"], finder.results["loss"]
    assert losses[-1] > 4 * min(losses) >= losses[-2] and rates[-1] < 1000 and 0.01 < finder.suggestion() < 1


def test_a_falling_negative_loss_is_no_divergence():
    class Negative(Bowl):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) - 1

    assert len(search(Negative(), max_lr=0.5).results["lr"]) == 100


def test_an_error_from_weights_gone_nan_is_divergence():
    class Strict(Bowl):
        def training_step(self, batch, batch_idx):
            torch.distributions.Normal(self.w, 1, validate_args=True)
            return (self.w - 1) ** 2 * (math.nan if self.global_step == 20 else 1)

    model = Strict()
    assert len(search(model, early_stop_threshold=None).results["lr"]) == 21 and model.w.item() == 0


def test_too_few_points_change_nothing():
    model = Bowl()
    with pytest.warns(UserWarning, match="no rate to suggest"):
        search(model, min_lr=10, max_lr=100)
    assert model.lr == 0.01


def test_manual_optimization_sweeps_past_the_modules_scheduler():
    class Manual(Bowl):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.lr_schedulers().step()
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 5, cycle_momentum=False)]

    assert search(Manual()).results == search(Bowl()).results


def test_the_rate_goes_to_the_named_hyperparameter():
    model = Bowl()
    model.save_hyperparameters({"alpha": 1.0})
    result = make_trainer(auto_lr_find="alpha", max_epochs=1).tune(model)
    assert (model.hparams.alpha, model.lr) == (result["lr_find"].suggestion(), 0.01)


def test_a_rate_found_in_the_middle_rescales_the_schedule_of_the_groups_that_use_it():
    class Later(LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    class Grouped(Bowl):
        def configure_optimizers(self):
            groups = [{"params": [self.w]}, {"params": [torch.zeros(1, requires_grad=True)], "lr": 0.5}]
            optimizer = torch.optim.SGD(groups, self.lr)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    model, trainer = Grouped(rows=2), make_trainer(Later(), max_epochs=3)
    trainer.fit(model)
    assert model.lr != 0.01 and model.rates[-2:] == pytest.approx([model.lr / 2, model.lr / 4])
    assert trainer.optimizers[0].param_groups[1]["lr"] == 0.5 / 8


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"attr_name": "absent"}, AttributeError, "absent"),
        ({"mode": "cubic"}, InvalidArgument, "cubic"),
        ({"min_lr": 0}, InvalidArgument, "min_lr"),
        ({"min_lr": 2}, InvalidArgument, "max_lr"),
        ({"num_training": 0}, InvalidArgument, "steps"),
        ({"early_stop_threshold": 0.5}, InvalidArgument, "threshold"),
        ({"method": "test"}, InvalidArgument, "method"),
        ({"dataloaders": ones(1)}, InvalidArgument, "train_dataloaders"),
        ({"train_dataloaders": iter(ones(1))}, MisconfigurationException, "use up"),
    ],
)
def test_bad_input_is_refused_before_any_step(options, error, words):
    model = Bowl()
    with pytest.raises(error, match=words):
        search(model, **options)
    assert not model.sizes


def test_fast_dev_run_does_not_search():
    with pytest.warns(UserWarning, match="no search"):
        assert search(Bowl(), trainer=make_trainer(fast_dev_run=True)) is None


def test_the_bar_follows_the_trainers(capsys):
    for shown in (False, True):
        search(Bowl(), trainer=make_trainer(max_epochs=1, enable_progress_bar=shown), num_training=15)
        assert ("15/15" in capsys.readouterr().err) == shown


def test_the_plot_shows_the_results_and_the_suggestion():
    pytest.importorskip("matplotlib").use("agg")
    finder = search(Bowl())
    (axes,) = finder.plot(suggest=True).axes
    curve, mark = axes.lines
    assert list(curve.get_ydata()) == finder.results["loss"] and list(mark.get_xdata()) == [finder.suggestion()]
    assert axes.get_xscale() == "log" and finder.plot(ax=axes) is axes.figure


def both_searches(**options):
    for library in ("truestep", "lightning.pytorch"):
        kit = kit_for(library)

        class Flat(kit.Tally):
            def training_step(self, batch, batch_idx):
                return self.w * 0 + 2

        tuner = pytest.importorskip(f"{library}.tuner").Tuner(kit.make_trainer(max_epochs=1))
        yield tuner.lr_find(Flat(), ones(4), update_attr=False, **options)


def test_lightning_skips_a_rate_misreports_the_loss_and_stops_at_max_epochs():
    ours, theirs = both_searches(min_lr=0.1, max_lr=0.6, num_training=6, mode="linear")
    assert ours.results == {"lr": pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]), "loss": pytest.approx([2] * 6)}
    assert theirs.results["lr"][1] > 0.25 and theirs.results["loss"][0] < 1.1 and len(theirs.results["lr"]) == 4


def test_lightning_suggests_the_smallest_rate_where_we_suggest_the_steepest_fall():
    ours, theirs = both_searches(num_training=2)
    rates = [10 ** (step / 4 - 10) for step in range(40)]
    ours.results = theirs.results = {"lr": rates, "loss": [-math.tanh((step - 25) / 6) for step in range(40)]}
    assert (ours.suggestion(), theirs.suggestion()) == pytest.approx((rates[25], rates[10]))


def test_the_trainers_flags():
    with pytest.warns(UserWarning, match="nothing to do"):
        assert make_trainer().tune(Bowl()) == {}
    trainer = make_trainer(auto_scale_batch_size="binsearch", max_epochs=1)
    assert trainer.tune(Bowl(room=11), scale_batch_size_kwargs={"margin": 0}) == {"scale_batch_size": 11}
    for flag in ({"auto_lr_find": 0.1}, {"auto_scale_batch_size": "guess"}):
        with pytest.raises(InvalidArgument, match=next(iter(flag))):
            make_trainer(**flag)
    for given, kind in (([], StochasticWeightAveraging), ([EMAWeightAveraging()], EMAWeightAveraging)):
        assert list(map(type, make_trainer(*given, stochastic_weight_avg=True).callbacks)) == [kind]
