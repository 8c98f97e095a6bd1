"""Each row of docs/differences.md: one program, run on both libraries, with both results asserted."""

import importlib
import math
import os
import tempfile
from contextlib import chdir
from dataclasses import dataclass

import pytest
import torch

from tests.kit import halving, kit_for, names_in, numbers, ones, plateau, stream, weight_in, weights_in

pytestmark = pytest.mark.filterwarnings("ignore")
RAISES = "raises"


def assert_results(program, lightning, ours):
    """Run `program(kit)` on each library in a folder of its own. A result may be `(RAISES, part of the message)`."""
    for library, expected in (("lightning.pytorch", lightning), ("truestep", ours)):
        with chdir(tempfile.mkdtemp(dir=os.getcwd())):
            if isinstance(expected, tuple) and expected[0] == RAISES:
                with pytest.raises(Exception, match=expected[1]):
                    program(kit_for(library))
            else:
                assert program(kit_for(library)) == expected, library


def fitted(kit, data, *callbacks, model=None, validates=True, **options):
    model = model or kit.Tally()
    kit.make_trainer(*callbacks, **options).fit(model, data, ones(1) if validates else None)
    return model


def saved(kit, data, saver, **options):
    fitted(kit, data, kit.callbacks.ModelCheckpoint("saves", **saver), **options)
    return weights_in("saves")


def changed(kit, **methods):
    return type("Changed", (kit.Tally,), methods)


# One clock


def test_validation_waits_for_the_window():
    def program(kit):
        model = fitted(kit, numbers([1, 2, 3, 6]), max_epochs=1, accumulate_grad_batches=4, val_check_interval=1)
        return model.validated, model.w.item()

    assert_results(program, lightning=([0, 0, 0, 1], 3), ours=([1], 3))


def test_an_interval_across_epochs_does_not_drift():
    options = {"accumulate_grad_batches": 3, "val_check_interval": 15, "check_val_every_n_epoch": None}
    assert_results(
        lambda kit: fitted(kit, ones(67), max_epochs=4, **options).validated[8:14],
        lightning=[46, 51, 56, 61, 66, 72],
        ours=[45, 50, 55, 60, 65, 70],
    )


def test_a_fraction_validates_n_times_and_at_the_end():
    assert_results(
        lambda kit: fitted(kit, ones(11), max_epochs=1, val_check_interval=0.25).validated,
        lightning=[2, 4, 6, 8, 10],
        ours=[3, 6, 9, 11],
    )


def test_scheduler_frequency_counts_across_epochs():
    def program(kit):
        return fitted(kit, ones(2), model=kit.Tally(schedule=halving(interval="step", frequency=3)), max_epochs=3).rates

    assert_results(program, lightning=[1] * 6, ours=[1, 1, 1, 0.5, 0.5, 0.5])


def test_scheduler_frequency_counts_updates():
    def program(kit):
        model = kit.Tally(schedule=halving(interval="step", frequency=2))
        return fitted(kit, ones(8), model=model, max_epochs=1, accumulate_grad_batches=2).rates

    assert_results(program, lightning=[1, 0.5, 0.25, 0.125], ours=[1, 1, 0.5, 0.5])


def test_a_dropped_update_does_not_advance_the_schedule():
    def program(kit):
        scaler = kit.lib.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        model = kit.Tally(schedule=halving(interval="step"))
        return fitted(kit, numbers([math.inf, 1, 1]), model=model, max_epochs=1, plugins=[scaler]).w.item()

    assert_results(program, lightning=0.75, ours=1.5)


def refuses(index):
    return lambda self, batch, batch_idx: -1 if batch_idx == index else None


def test_a_refused_batch_does_not_advance_the_step_schedule():
    def program(kit):
        models = (
            changed(kit, on_train_batch_start=refuses(1))(schedule=halving(interval=i)) for i in ("step", "epoch")
        )
        return [fitted(kit, ones(4), model=model, max_epochs=3).rates for model in models]

    assert_results(program, lightning=[[1, 0.25, 0.0625], [1, 0.5, 0.25]], ours=[[1, 0.5, 0.25]] * 2)


def test_the_estimate_follows_an_accumulation_schedule():
    def program(kit):
        model = changed(kit, setup=lambda self, stage: self.seen.append(self.trainer.estimated_stepping_batches))()
        fitted(kit, ones(8), kit.callbacks.GradientAccumulationScheduler({1: 4}), model=model, max_epochs=3)
        return model.seen[0], len(model.rates)

    assert_results(program, lightning=(24, 12), ours=(12, 12))


def test_the_estimate_touches_no_data():
    def program(kit):
        def setup(self, stage):
            before = torch.get_rng_state()
            assert self.trainer.estimated_stepping_batches == 2
            self.drew = not torch.equal(before, torch.get_rng_state())

        return fitted(kit, ones(2), model=changed(kit, setup=setup)(), max_epochs=1).drew

    assert_results(program, lightning=True, ours=False)


def test_a_step_trigger_is_not_jumped_over():
    def program(kit):
        model = changed(kit, training_step=lambda self, batch: [self.optimizers().step() for _ in "ab"] and None)()
        model.automatic_optimization = False
        saver = {"every_n_train_steps": 3, "save_top_k": -1, "filename": "{step:02d}"}
        saved(kit, ones(6), saver, model=model, max_epochs=1)
        return [int(name[5:7]) for name in names_in("saves")]

    assert_results(program, lightning=[6, 12], ours=[4, 6, 10, 12])


# Ends


def test_a_short_window_is_a_true_mean():
    assert_results(
        lambda kit: fitted(kit, numbers([1, 2, 3, 6, 8]), max_epochs=1, accumulate_grad_batches=4).w.item(),
        lightning=3 + 2,
        ours=3 + 8,
    )


def test_a_stream_that_ends_early_is_stepped_and_validated():
    def program(kit):
        model = fitted(kit, stream(3, overstated=True), max_epochs=1, accumulate_grad_batches=2)
        return model.w.item(), model.validated

    assert_results(program, lightning=(1, []), ours=(2, [2]))


def test_a_refused_batch_does_not_drop_the_open_window():
    def program(kit):
        model = changed(kit, on_train_batch_start=refuses(3))()
        return fitted(kit, numbers([1, 3, 5, 7, 9]), model=model, max_epochs=1, accumulate_grad_batches=2).w.item()

    assert_results(program, lightning=2, ours=2 + 5)


def test_a_stop_request_does_not_drop_the_open_window():
    def program(kit):
        model = changed(kit, on_train_batch_end=lambda self, *_: setattr(self.trainer, "should_stop", True))()
        return fitted(kit, numbers([4, 8]), model=model, max_epochs=1, accumulate_grad_batches=2).w.item()

    assert_results(program, lightning=0, ours=4)


def test_a_step_limit_leaves_the_epoch_open():
    def program(kit):
        saver, data = kit.callbacks.ModelCheckpoint("saves"), numbers([1, 2, 3, 4])
        fitted(kit, data, saver, model=kit.Tally(schedule=halving()), max_steps=2, validates=False)
        model = kit.Tally(schedule=halving())
        kit.make_trainer(max_steps=4).fit(model, data, ckpt_path=saver.best_model_path)
        return model.seen

    assert_results(program, lightning=[[1], [2]], ours=[[3], [4]])


def test_a_cut_epoch_uses_no_patience():
    def program(kit):
        stopper = kit.callbacks.EarlyStopping("score")
        fitted(kit, ones(2), stopper, model=kit.Tally(lambda w: 0), max_steps=5)
        return stopper.wait_count

    assert_results(program, lightning=2, ours=1)


def test_an_epochs_last_save_follows_its_plateau_scheduler():
    def program(kit):
        saver = kit.callbacks.ModelCheckpoint("saves")
        fitted(kit, ones(1), saver, model=kit.Tally(lambda w: 0, plateau()), max_epochs=2)
        return torch.load(saver.best_model_path)["optimizer_states"][0]["param_groups"][0]["lr"]

    assert_results(program, lightning=1, ours=0.5)


# Metrics and checkpoints


def test_top_k_holds_validated_epochs_only():
    saver = {"monitor": "score", "save_top_k": 10, "save_on_train_epoch_end": True}
    assert_results(
        lambda kit: saved(kit, ones(1), saver, max_epochs=6, check_val_every_n_epoch=2),
        lightning=[2, 3, 4, 5, 6],
        ours=[2, 4, 6],
    )


def test_a_step_save_is_ranked_by_its_own_weights():
    def program(kit):
        saver, model = {"monitor": "score", "every_n_train_steps": 2}, kit.Tally(lambda w: abs(w - 4))
        return saved(kit, ones(20), saver, model=model, max_steps=8, val_check_interval=2)

    assert_results(program, lightning=[6], ours=[4])


def test_a_cut_epoch_is_not_ranked_by_the_epoch_before():
    saver = {"monitor": "score", "save_top_k": 2}
    assert_results(lambda kit: saved(kit, ones(4), saver, max_steps=6), lightning=[4, 6], ours=[4])


def test_a_file_name_waits_for_the_validation_of_its_step():
    def program(kit):
        saver = {"filename": "{step}_{score:.0f}", "auto_insert_metric_name": False, "every_n_train_steps": 2}
        saved(kit, ones(9), {**saver, "save_top_k": -1}, model=kit.Tally(float), max_steps=4, val_check_interval=2)
        return names_in("saves")

    assert_results(program, lightning=["2_0.ckpt", "4_2.ckpt"], ours=["2_2.ckpt", "4_4.ckpt"])


def test_early_stopping_consumes_each_value_once():
    def program(kit):
        stopper = kit.callbacks.EarlyStopping("score", patience=2, check_on_train_epoch_end=True, strict=False)
        return fitted(kit, ones(1), stopper, max_epochs=9, check_val_every_n_epoch=3).w.item()

    assert_results(program, lightning=5, ours=9)


def test_a_plateau_scheduler_consumes_each_value_once():
    def program(kit):
        model = kit.Tally(lambda w: 100 - w, plateau(patience=1, strict=False))
        return fitted(kit, ones(1), model=model, max_epochs=6, check_val_every_n_epoch=3).rates[-1]

    assert_results(program, lightning=0.5, ours=1)


def test_a_plateau_scheduler_waits_for_the_first_validation():
    assert_results(
        lambda kit: fitted(kit, ones(1), model=kit.Tally(None, plateau()), max_epochs=2, check_val_every_n_epoch=2).w,
        lightning=(RAISES, "not available"),
        ours=2,
    )


def test_a_held_back_stop_lapses():
    def program(kit):
        stopper, model = kit.callbacks.EarlyStopping("score", patience=2), kit.Tally(lambda w: 0 if w <= 3 else -w)
        return fitted(kit, ones(1), stopper, model=model, min_epochs=6, max_epochs=10).w.item()

    assert_results(program, lightning=6, ours=10)


def test_patience_stays_in_epochs_with_an_interval_of_one_batch():
    def program(kit):
        stopper = kit.callbacks.EarlyStopping("score")
        return fitted(kit, ones(4), stopper, model=kit.Tally(lambda w: 0), max_epochs=9, val_check_interval=1).w.item()

    assert_results(program, lightning=16, ours=16)


def test_a_monitor_of_the_training_epoch_waits_for_its_end():
    def program(kit):
        model = changed(kit, on_train_epoch_end=lambda self: self.log("late", 1.0))()
        return saved(kit, ones(4), {"monitor": "late"}, model=model, max_epochs=1, val_check_interval=2)

    assert_results(program, lightning=(RAISES, "could not find"), ours=[4])


def test_epoch_reductions_lose_no_precision():
    def program(kit):
        def validation_step(self, batch, batch_idx):
            self.log("count", int(batch), reduce_fx="sum")

        model = changed(kit, validation_step=validation_step)()
        return kit.make_trainer().validate(model, numbers([2**24, 1, 1, 1]), verbose=False)[0]["count"]

    assert_results(program, lightning=2**24, ours=2**24 + 3)


def test_low_precision_values_are_summed_in_a_wide_type():
    def program(kit):
        model = changed(kit, validation_step=lambda self, batch: self.log("sum", batch[0], reduce_fx="sum"))()
        return kit.make_trainer(precision="bf16-true").validate(model, numbers([2**24, 1, 1]), verbose=False)[0]["sum"]

    assert_results(program, lightning=2**24, ours=2**24 + 2)


def test_last_is_the_latest():
    def program(kit):
        saved(kit, ones(1), {"monitor": "score", "save_last": True}, model=kit.Tally(float), max_epochs=5)
        return weight_in("saves/last.ckpt")

    assert_results(program, lightning=1, ours=5)


def test_nan_parameters_do_not_replace_a_checkpoint():
    def program(kit):
        saver = {"every_n_train_steps": 1, "save_last": True}
        return str(saved(kit, numbers([1, math.nan]), saver, max_epochs=1, validates=False))

    assert_results(program, lightning="[nan, nan]", ours="[1.0, 1.0]")


def test_an_unmonitored_epoch_trigger_ignores_validation():
    saver = {"every_n_epochs": 2, "save_top_k": -1}
    assert_results(
        lambda kit: saved(kit, ones(1), saver, max_epochs=6, check_val_every_n_epoch=3), lightning=[6], ours=[2, 4, 6]
    )


def test_without_validation_data_a_save_is_due_at_each_epochs_end():
    saver = {"save_on_train_epoch_end": False, "save_top_k": -1}
    assert_results(lambda kit: saved(kit, ones(1), saver, max_epochs=2, validates=False), lightning=[], ours=[1, 2])


def test_a_fixed_name_is_rewritten_as_in_lightning():
    saver = {"filename": "model", "save_top_k": -1}
    assert_results(lambda kit: saved(kit, ones(1), saver, max_epochs=3), lightning=[3], ours=[3])


def test_enable_graph_keeps_the_graph():
    def program(kit):
        model = changed(kit, on_train_batch_end=lambda self, *_: self.log("x", 2 * self.w, enable_graph=True))()
        return fitted(kit, ones(1), model=model, max_epochs=1).trainer.callback_metrics["x"].requires_grad

    assert_results(program, lightning=False, ours=True)


# Arguments and data


@pytest.mark.parametrize("kind", ["train", "val"])
def test_an_empty_loader_is_an_error(kind):
    def program(kit):
        model, data = kit.Tally(), {"train": ones(1), "val": ones(1), kind: numbers([])}
        kit.make_trainer(max_epochs=1).fit(model, *data.values())
        return model.validated

    assert_results(program, lightning=[], ours=(RAISES, f"{kind} loader is empty"))


def test_a_used_up_generator_is_an_error():
    assert_results(
        lambda kit: fitted(kit, iter(ones(2)), max_epochs=3).w.item(), lightning=2, ours=(RAISES, "no batch in epoch 1")
    )


def test_max_time_beside_a_timer_is_an_error():
    assert_results(
        lambda kit: len(kit.make_trainer(kit.callbacks.Timer({"days": 2}), max_time={"days": 1}).callbacks),
        lightning=1,
        ours=(RAISES, "not both"),
    )


def test_a_negative_interval_is_an_error():
    assert_results(
        lambda kit: fitted(kit, ones(1), max_epochs=1, check_val_every_n_epoch=-1).validated,
        lightning=[1],
        ours=(RAISES, "above 0"),
    )


def test_a_hook_that_is_never_called_is_an_error():
    assert_results(
        lambda kit: fitted(kit, ones(1), model=changed(kit, on_epoch_end=lambda self: 1 / 0)(), max_epochs=1).w,
        lightning=1,
        ours=(RAISES, "on_train_epoch_end"),
    )


def test_lbfgs_with_accumulation_is_an_error():
    def program(kit):
        model = changed(kit, configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), max_iter=2))()
        return fitted(kit, ones(2), model=model, max_epochs=1, accumulate_grad_batches=2).global_step

    assert_results(program, lightning=1, ours=(RAISES, "LBFGS"))


def test_steps_that_take_the_iterator_are_unsupported():
    def program(kit):
        model = changed(kit, training_step=lambda self, dataloader_iter: -self(next(dataloader_iter)[0]).sum())()
        return fitted(kit, ones(3), model=model, max_epochs=1).w.item()

    assert_results(program, lightning=3, ours=(RAISES, "dataloader_iter"))


def test_a_new_validation_interval_takes_effect():
    def program(kit):
        model = changed(kit, on_train_epoch_end=lambda self: setattr(self.trainer, "val_check_interval", 2))()
        return fitted(kit, ones(4), model=model, max_epochs=2).validated

    assert_results(program, lightning=[4, 8], ours=[4, 6, 8])


def test_training_takes_a_sequential_combined_loader():
    def program(kit):
        combined = importlib.import_module(f"{kit.lib.__name__}.utilities").CombinedLoader
        return fitted(kit, combined([numbers([1]), numbers([2])], "sequential"), max_epochs=1).seen

    assert_results(program, lightning=(RAISES, "does not support"), ours=[[1], [2]])


def test_batch_counts_are_of_the_batches_that_run():
    def program(kit):
        combined = importlib.import_module(f"{kit.lib.__name__}.utilities").CombinedLoader
        trainer = kit.make_trainer()
        trainer.validate(kit.Tally(), combined([ones(3), ones(2)], "min_size"), verbose=False)
        return trainer.num_val_batches

    assert_results(program, lightning=[3, 2], ours=[2])


def test_a_batch_may_be_a_frozen_dataclass():
    @dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    def program(kit):
        model = changed(kit, training_step=lambda self, batch: -self(batch.x))()
        return fitted(kit, iter([Batch(torch.ones(()))]), model=model, max_epochs=1).w.item()

    assert_results(program, lightning=(RAISES, "frozen"), ours=1)


def test_ctrl_c_exits_with_the_signals_status():
    def interrupt(self):
        raise KeyboardInterrupt

    def program(kit):
        with pytest.raises(SystemExit) as exit_:
            fitted(kit, ones(1), model=changed(kit, on_train_start=interrupt)(), max_epochs=1)
        return exit_.value.code

    assert_results(program, lightning=1, ours=130)
