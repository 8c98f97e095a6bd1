"""What a Trainer shows, and repeated calls on it."""

import copy
import enum
import pickle

import pytest
import torch

from tests.kit import Rows, Tally, kit_for, make_trainer, names_in, ones
from truestep.callbacks import Callback, EarlyStopping, LambdaCallback, ModelCheckpoint, Timer
from truestep.loggers import CSVLogger
from truestep.utilities.exceptions import MisconfigurationException

PROPERTIES = """
    accumulate_grad_batches check_val_every_n_epoch ckpt_path current_epoch device_ids enable_validation evaluating
    fast_dev_run global_rank global_step gradient_clip_val interrupted is_global_zero limit_train_batches
    limit_val_batches log_every_n_steps max_epochs max_steps min_epochs min_steps num_devices num_nodes
    num_sanity_val_batches num_sanity_val_steps num_training_batches num_val_batches overfit_batches precision
    predicting sanity_checking should_stop testing training val_check_interval validating world_size callback_metrics
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_batch_end", "on_validation_end", "on_fit_end"])
def test_properties_are_lightnings(hook):
    def shown(library):
        kit, seen = kit_for(library), []

        def look(trainer, *args, **kwargs):
            state = {name: copy.copy(getattr(trainer, name)) for name in PROPERTIES.split()}
            state |= {name: value and value.value for name, value in vars(trainer.state).items()}
            seen.append({name: v.value if isinstance(v, enum.Enum) else v for name, v in state.items()})

        trainer = kit.make_trainer(kit.callbacks.LambdaCallback(**{hook: look}), max_epochs=2, num_sanity_val_steps=1)
        trainer.fit(kit.Tally(), ones(3), ones(2))
        return seen

    assert shown("truestep") == shown("lightning.pytorch")


def test_a_second_fit_counts_on_and_a_finished_one_does_nothing():
    model, trainer = Tally(), make_trainer(max_epochs=1)
    for _ in range(2):
        trainer.fit(model, ones(2), ones(1))
    assert model.w == 2
    trainer.test(model, ones(1), verbose=False)
    assert trainer.num_training_batches == 2
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, ones(2), ones(1))
    assert (model.validated, trainer.current_epoch) == ([2, 4, 6], 3)


def test_jobs_that_a_second_fit_brings_wait_for_their_next_multiple(tmp_path):
    model, trainer = Tally(), make_trainer(max_epochs=1, val_check_interval="5 steps")
    trainer.fit(model, ones(6))
    trainer.fit_loop.max_epochs = 2
    trainer.callbacks.append(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1))
    trainer.fit(model, ones(6), ones(1))
    assert (model.validated, names_in(tmp_path)) == ([10], ["step=10.ckpt"])


@pytest.mark.parametrize("entry", ["validate", "test"])
def test_evaluating_the_present_the_best_or_a_named_checkpoint(tmp_path, entry):
    saver, model = ModelCheckpoint(tmp_path, monitor="score"), Tally(score=lambda w: abs(w - 2))
    trainer = make_trainer(saver, max_epochs=5)
    trainer.fit(model, ones(1), ones(1))
    assert getattr(trainer, entry)(model, ones(1)) == [{"score": 3}]
    with pytest.warns(UserWarning, match="best checkpoint"):
        assert getattr(trainer, entry)(dataloaders=ones(1)) == [{"score": 0}]
    assert getattr(make_trainer(), entry)(Tally(), ones(1), ckpt_path=saver.best_model_path) == [{"score": -2}]
    assert names_in(tmp_path) == ["epoch=1-step=2.ckpt"]


def test_a_call_inside_a_fit_is_refused_with_the_reason():
    nested = LambdaCallback(on_train_epoch_end=lambda trainer, module: trainer.test(module, ones(1)))
    with pytest.raises(MisconfigurationException, match="inside"):
        make_trainer(nested, max_epochs=2).fit(Tally(), ones(1))


def test_a_test_can_be_run_when_training_ends():
    results = []
    nested = LambdaCallback(on_train_end=lambda trainer, module: results.extend(trainer.test(module, ones(1))))
    make_trainer(nested, max_epochs=2).fit(Tally(), ones(1))
    assert results == [{"score": -2}]


def test_an_exception_reaches_the_callbacks_and_the_trainer_works_afterwards():
    class Fails(Tally):
        def on_train_epoch_start(self):
            raise OSError("disk")

    heard = []
    trainer = make_trainer(LambdaCallback(on_exception=lambda t, m, error: heard.append(str(error))), max_epochs=1)
    with pytest.raises(OSError, match="disk"):
        trainer.fit(Fails(), ones(2))
    assert trainer.interrupted and heard == ["disk"]
    trainer.fit(model := Tally(), ones(2))
    assert trainer.state.finished and model.w == 2


def test_a_compiled_module_trains_compiled_and_saves_plain_keys():
    graphs, trainer = [], make_trainer(max_epochs=1)

    class Plain(Tally):
        def training_step(self, batch, batch_idx):
            loss = -self(batch).mean()
            self.log("loss", loss)
            return loss

    model = Plain()
    trainer.fit(torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph), ones(3))
    trainer.save_checkpoint("a.ckpt")
    assert graphs and torch.load("a.ckpt")["state_dict"] == {"w": 3} and trainer.callback_metrics["loss"] == -2


def pickled(value):
    return pickle.loads(pickle.dumps(value))


class Copies(Callback):
    def __init__(self, clone):
        self.clone, self.steps = clone, []

    def check(self, trainer, module, *args, **kwargs):
        twin = self.clone(trainer)
        assert twin.global_step == trainer.global_step and twin.lightning_module is not module
        assert self.clone(module).w == module.w and module.trainer is trainer
        assert [c.state_key for c in self.clone(trainer.callbacks)] == [c.state_key for c in trainer.callbacks]
        self.steps.append(trainer.global_step)

    setup = on_train_batch_end = on_validation_batch_end = on_fit_end = check


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_everything_can_be_copied_before_during_and_after_a_run(tmp_path, clone):
    callbacks = Copies(clone), ModelCheckpoint(monitor="score"), EarlyStopping("score"), Timer("1 day")
    original = make_trainer(*callbacks, max_epochs=1, logger=[Rows(), CSVLogger(tmp_path)], enable_progress_bar=True)
    trainer = clone(original)
    trainer.fit(clone(Tally()), ones(2), ones(1))
    assert (trainer.callbacks[0].steps, original.global_step) == ([0, 1, 2, 2, 2], 0)
    later = clone(trainer)
    later.fit_loop.max_epochs = 2
    later.fit(later.lightning_module, ones(2), ones(1))
    assert (later.lightning_module.w, later.global_step, trainer.lightning_module.w) == (4, 4, 2)


def test_a_checkpoint_past_max_epochs_is_refused():
    first = make_trainer(max_epochs=3)
    first.fit(Tally(), ones(2))
    first.save_checkpoint("three.ckpt")
    make_trainer(max_epochs=3).fit(Tally(), ones(2), ckpt_path="three.ckpt")
    with pytest.raises(MisconfigurationException, match=r"three\.ckpt is from epoch 3, past the limit of 2 epochs"):
        make_trainer(max_epochs=2).fit(Tally(), ones(2), ckpt_path="three.ckpt")
