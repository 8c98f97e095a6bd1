"""The same programs on Lightning and on truestep."""

import inspect

import pytest
import torch
from torch.optim.swa_utils import get_ema_avg_fn

from tests.callbacks.averaging.nets import assert_same, net_class, rows
from tests.kit import halving, kit_for, numbers, ones, weight_in

THEIRS, OURS = LIBRARIES = ("lightning.pytorch", "truestep")


def on_both(program):
    return [program(kit_for(library)) for library in LIBRARIES]


def tallied(kit, callback, *others, model=None, path=None, **options):
    model = model or kit.Tally()
    kit.make_trainer(callback, *others, **options).fit(model, ones(2), ones(1), ckpt_path=path)
    return model


@pytest.mark.parametrize("name", ["WeightAveraging", "EMAWeightAveraging", "StochasticWeightAveraging"])
def test_signatures(name):
    theirs, ours = on_both(lambda kit: inspect.signature(getattr(kit.callbacks, name)).parameters)
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(str(ours[key].default) == str(theirs[key].default) for key in theirs if key != "swa_lrs")


@pytest.mark.parametrize("functions", [{}, {"avg_fn": get_ema_avg_fn(0.9)}])
def test_weight_averaging_has_the_same_bits_and_asks_the_same_questions(functions):
    def program(kit):
        class Asked(kit.callbacks.WeightAveraging):
            def should_update(self, step_idx=None, epoch_idx=None):
                asked.append((step_idx, epoch_idx))
                return step_idx != 2 and epoch_idx is None

        model, asked = net_class(kit.lib.__name__)(), []
        kit.make_trainer(Asked(**functions), max_epochs=3, accumulate_grad_batches=3).fit(model, rows(24), rows(4))
        return model, list(dict.fromkeys(asked))  # Lightning repeats a question at each batch until it gets a yes.

    (theirs, their_questions), (ours, our_questions) = on_both(program)
    assert_same(ours, theirs, skip="num_batches_tracked")
    assert (ours.scores, our_questions) == (theirs.scores, their_questions)


def test_ema_agrees_to_rounding_and_leaves_constant_tensors_alone():
    start = torch.rand(1000, generator=torch.Generator().manual_seed(0))

    def program(kit):
        model = kit.Tally()
        model.register_buffer("constant", start.clone())
        model.register_buffer("positions", torch.arange(1000))
        tallied(kit, kit.callbacks.EMAWeightAveraging(decay=0.9, update_every_n_steps=2), model=model, max_epochs=4)
        return model.w.item(), torch.equal(model.constant, start), torch.equal(model.positions, torch.arange(1000))

    theirs, ours = on_both(program)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-6)
    assert (theirs[1:], ours[1:]) == ((False, False), (True, True))


@pytest.mark.parametrize(("start", "theirs"), [("update_starting_at_step", 0), ("update_starting_at_epoch", 3.125)])
def test_no_average_before_the_start(start, theirs):
    def program(kit):
        return tallied(kit, kit.callbacks.EMAWeightAveraging(decay=0.5, **{start: 9}), max_epochs=2).w.item()

    assert on_both(program) == [theirs, 4]


@pytest.mark.parametrize(("weights_only", "theirs"), [(False, 3), (True, 4)])
def test_ranked_checkpoints_hold_what_was_measured(weights_only, theirs):
    def program(kit):
        class EachEpoch(kit.callbacks.WeightAveraging):
            def should_update(self, step_idx=None, epoch_idx=None):
                return epoch_idx is not None

        saver = kit.callbacks.ModelCheckpoint(kit.lib.__name__, monitor="score", save_weights_only=weights_only)
        tallied(kit, EachEpoch(), saver, max_epochs=2)
        return -saver.best_model_score.item(), weight_in(saver.best_model_path)

    assert on_both(program) == [(2, theirs), (3, 3)]


def test_the_modules_epoch_end_hook_sees_the_average():
    def program(kit):
        class Looking(kit.Tally):
            def on_validation_epoch_end(self):
                self.looked = self.w.item()

        return tallied(kit, kit.callbacks.WeightAveraging(), model=Looking(), max_epochs=1).looked

    assert on_both(program) == [2, 1.5]


def test_an_average_of_16_bit_weights_moves():
    def program(kit):
        trainer = kit.make_trainer(kit.callbacks.EMAWeightAveraging(), max_epochs=1, precision="bf16-true")
        trainer.fit(model := kit.Tally(), numbers([64, 16] + [0] * 199))
        return model.w.item()

    assert on_both(program) == [pytest.approx(80 - 16 * 0.999**200, abs=0.25)] * 2


def test_validating_a_checkpoint_after_the_fit():
    def program(kit):
        saver = kit.callbacks.ModelCheckpoint(kit.lib.__name__, monitor="score")
        trainer = kit.make_trainer(kit.callbacks.WeightAveraging(), saver, max_epochs=3)
        trainer.fit(model := kit.Tally(score=float), ones(3), ones(1))
        return trainer.validate(model, ones(1), ckpt_path="best", verbose=False)[0]["score"]

    assert on_both(program) == [2, 2]


@pytest.mark.parametrize("start", [1, 3, 0.5])
@pytest.mark.parametrize("curve", ["cos", "linear"])
def test_an_epoch_schedule_anneals_with_the_same_bits(start, curve):
    def program(kit):
        swa = kit.callbacks.StochasticWeightAveraging(0.01, start, 3, curve)
        return tallied(kit, swa, model=kit.Tally(schedule=halving()), max_epochs=7).rates, swa.swa_start

    theirs, ours = on_both(program)
    assert ours == theirs


def test_a_step_schedule_anneals_per_step():
    def program(kit):
        swa = kit.callbacks.StochasticWeightAveraging(0.05, 2, 2, "linear")
        return tallied(kit, swa, model=kit.Tally(schedule=halving(interval="step")), max_epochs=3).rates

    theirs, ours = on_both(program)
    assert theirs == pytest.approx([1, 0.5, 0.25, 0.25, 0.15, 0.15])
    assert ours == pytest.approx([1, 0.5, 0.25, 0.2, 0.15, 0.1])


def test_swa_includes_the_last_epoch_and_saves_its_result():
    def program(kit):
        saver = kit.callbacks.ModelCheckpoint(kit.lib.__name__, save_last=True)
        model = tallied(kit, kit.callbacks.StochasticWeightAveraging(1.0, 2), saver, max_epochs=4)
        return model.w.item(), weight_in(saver.last_model_path)

    assert on_both(program) == [(4, 8), (6, 6)]


def test_the_batch_norm_pass_is_no_epoch():
    def program(kit):
        trainer = kit.make_trainer(kit.callbacks.StochasticWeightAveraging(0.01), max_epochs=2)
        trainer.fit(net_class(kit.lib.__name__)(), rows())
        return trainer.current_epoch, trainer.global_step

    assert on_both(program) == [(3, 7), (2, 6)]


@pytest.mark.parametrize("epoch", [0, 3])
@pytest.mark.parametrize(("writer", "reader"), [(THEIRS, OURS), (OURS, THEIRS)])
def test_each_resumes_the_others_checkpoints(writer, reader, epoch):
    def both_callbacks(library, path=None):
        kit = kit_for(library)
        ema = kit.callbacks.EMAWeightAveraging(decay=0.5, update_starting_at_step=3)
        swa = kit.callbacks.StochasticWeightAveraging(0.1, 3, 4, "linear")
        for name, callback in (("ema", ema), ("swa", swa)):
            saver = kit.callbacks.ModelCheckpoint(f"{library}/{name}", "{epoch}", save_top_k=-1)
            yield tallied(kit, callback, saver, max_epochs=7, path=path and path.format(name))

    ema, swa = both_callbacks(writer)
    resumed_ema, resumed_swa = both_callbacks(reader, f"{writer}/{{}}/epoch={epoch}.ckpt")
    assert resumed_ema.w.item() == pytest.approx(ema.w.item())
    assert resumed_swa.rates == pytest.approx(swa.rates[2 * epoch + 2 :])
    ends = torch.tensor(swa.rates).cumsum(0)[1::2]
    averaged = {(THEIRS, 0): [2, 3, 4, 5, 6], (THEIRS, 3): [1, 2, 3, 4, 5, 6], (OURS, 0): [1, 2, 3, 4, 5]}
    assert resumed_swa.w.item() == pytest.approx(ends[averaged.get((writer, epoch), [2, 3, 4, 5])].mean().item())
