"""A run with a search ends on the bits of a run that was given the value."""

import gc
import operator
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Rows, kit_for, make_trainer, numbers
from tests.tuner.subjects import Bowl, Data, Net, outcome, seeded
from truestep.callbacks import BatchSizeFinder, Callback, EarlyStopping, LearningRateFinder, ModelCheckpoint
from truestep.plugins import MixedPrecision
from truestep.tuner import Tuner

RATES = {"min_lr": 1e-4, "max_lr": 0.1, "early_stop_threshold": None}


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    gc.freeze()
    yield
    gc.unfreeze()


def fitted(model, data, *callbacks, trainer=None, ckpt_path=None, **options):
    trainer = trainer or make_trainer(*callbacks, **{"max_epochs": 3, "num_sanity_val_steps": 1, **options})
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return outcome(trainer)


class AtEpoch(LearningRateFinder, BatchSizeFinder):
    """Searches at the start of one epoch, as users' subclasses do."""

    def __init__(self, what, epoch, **options):
        if what == "rate":
            LearningRateFinder.__init__(self, num_training_steps=14, **RATES, **options)
        else:
            BatchSizeFinder.__init__(self, **options)
        self.search, self.epoch = self.lr_find if what == "rate" else self.scale_batch_size, epoch

    def load_state_dict(self, state):
        self._found = dict(state)

    def on_fit_start(self, *args):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            self.search(trainer, module)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_a_fit_after_both_searches_is_that_of_a_fresh_run(late, once):
    model, data = seeded(Net, late=late), Data(once=once)
    trainer = make_trainer(max_epochs=3, num_sanity_val_steps=1, auto_lr_find=True, auto_scale_batch_size=True)
    found = trainer.tune(model, datamodule=data, lr_find_kwargs={"num_training": 14, **RATES})
    assert (data.batch_size, model.lr) == (8, found["lr_find"].suggestion()) and found["scale_batch_size"] == 8
    assert data.passes == 0 and trainer.state.status == "initializing" and not trainer.optimizers
    assert fitted(model, data, trainer=trainer) == fitted(seeded(Net, model.lr, late=late), Data(8, once))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"precision": "bf16-true"},
        lambda: {"precision": "64-true", "accumulate_grad_batches": 3},
        lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))},
    ],
)
def test_precision_and_the_loss_scaler_keep_no_trace(options):
    model, data, trainer = seeded(Net), Data(), make_trainer(max_epochs=3, num_sanity_val_steps=1, **options())
    Tuner(trainer).lr_find(model, data, num_training=14, update_attr=False, **RATES)
    assert model.dtype == model.net[0].weight.dtype == torch.float32
    assert fitted(model, data, trainer=trainer) == fitted(seeded(Net), Data(), **options())


@pytest.mark.parametrize("at_epoch_start", [False, True])
def test_finder_callbacks_give_the_run_that_was_given_the_value(at_epoch_start):
    size = AtEpoch("size", 0) if at_epoch_start else BatchSizeFinder()
    assert fitted(seeded(Net), Data(), size) == fitted(seeded(Net), Data(8))
    model = seeded(Net)
    rate = AtEpoch("rate", 0) if at_epoch_start else LearningRateFinder(num_training_steps=14, **RATES)
    assert fitted(model, Data(), rate) == fitted(seeded(Net, model.lr), Data()) and model.lr != 0.01


@pytest.mark.parametrize("loading", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_search_in_the_middle_of_a_fit_changes_nothing(loading):
    plain, searched = Rows(), Rows()
    expected = fitted(seeded(Net), Data(**loading), logger=plain, log_every_n_steps=1)
    finder = AtEpoch("rate", 1, update_attr=False)
    assert fitted(seeded(Net), Data(**loading), finder, logger=searched, log_every_n_steps=1) == expected
    assert searched.rows == plain.rows and len(finder.optimal_lr.results["lr"]) == 14


def test_a_search_inside_an_accumulation_window_keeps_its_gradients():
    class InWindow(LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 3:
                self.lr_find(trainer, module)

    searched = fitted(seeded(Net), Data(), InWindow(num_training_steps=2, update_attr=False), accumulate_grad_batches=3)
    assert searched == fitted(seeded(Net), Data(), accumulate_grad_batches=3)


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_evaluation_with_a_size_finder_is_that_of_the_size(method):
    def result(data, *callbacks):
        answer = getattr(make_trainer(*callbacks), method)(seeded(Net), datamodule=data)
        return [batch.tolist() for batch in answer] if method == "predict" else answer

    assert result(Data(), BatchSizeFinder()) == result(Data(8))
    assert Tuner(make_trainer()).scale_batch_size(Net(), datamodule=Data(), method=method) == 8


@pytest.mark.parametrize("what", ["rate", "size"])
@pytest.mark.parametrize("epoch", [None, 1])
def test_a_resumed_run_does_not_search_again(tmp_path, what, epoch):
    class Still(Net):
        """Without the state that no checkpoint holds."""

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return (self(batch) - batch[1]).square().mean()

        def __init__(self):
            super().__init__()
            self.steps = 0

    def run(**options):
        usual = LearningRateFinder(num_training_steps=14, **RATES) if what == "rate" else BatchSizeFinder()
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10, save_top_k=-1)
        model, data = seeded(Still), Data()
        ending = fitted(model, data, usual if epoch is None else AtEpoch(what, epoch), saver, **options)
        return (ending, model.lr, data.batch_size), model.steps

    whole, _ = run()
    resumed, steps = run(ckpt_path=tmp_path / "step=10.ckpt")
    assert resumed == whole and steps == whole[0][2] - 10


@pytest.mark.parametrize("trouble", ["error", "signal"])
def test_a_search_that_fails_leaves_no_trace(trouble):
    class Troubled(Net):
        def on_after_backward(self):
            if self.armed and self.global_step == 3:
                self.net[0].eval().requires_grad_(False)
                if trouble == "error":
                    raise OSError("no luck")
                os.kill(os.getpid(), signal.SIGINT)

    model, data, trainer = seeded(Troubled), Data(), make_trainer(max_epochs=3, num_sanity_val_steps=1)
    model.armed = True
    for search in (Tuner(trainer).lr_find, lambda *args: Tuner(trainer).scale_batch_size(*args, steps_per_trial=5)):
        with pytest.raises((OSError, KeyboardInterrupt, SystemExit)):
            search(model, data)
    model.armed = False
    assert all(parameter.grad is None for parameter in model.parameters()) and not trainer.interrupted
    assert fitted(model, data, trainer=trainer) == fitted(seeded(Net), Data())


def test_a_search_writes_logs_saves_and_stops_nothing(tmp_path):
    class Saving(Net):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "own.ckpt")
            self.trainer.should_stop = True
            self.logger.experiment.add_text("a", "b")

        def configure_callbacks(self):
            return [ModelCheckpoint(tmp_path, every_n_train_steps=1), EarlyStopping("absent")]

    class Counter(Callback):
        batches = 0

        def on_train_batch_end(self, *args):
            type(self).batches += 1

    counter = Counter()
    trainer = make_trainer(counter, logger=True, max_steps=1, max_time={"seconds": 0}, log_every_n_steps=1)
    callbacks = list(trainer.callbacks)
    assert len(Tuner(trainer).lr_find(Saving(), Data(), num_training=20, **RATES).results["lr"]) == 20
    assert not list(tmp_path.iterdir()) and not counter.batches and trainer.callbacks == callbacks
    assert (trainer.max_steps, trainer.should_stop, trainer.callback_metrics) == (1, False, {})


def test_a_callback_that_freezes_in_setup_shapes_the_search_and_is_undone():
    class Freezer(Callback):
        def setup(self, trainer, module, stage):
            self.done = module.spare.requires_grad_(False) is not None

    class Watching(Bowl):
        def on_train_start(self):
            self.was_trainable = self.spare.requires_grad

    model, freezer = Watching(), Freezer()
    model.spare = torch.nn.Parameter(torch.ones(()))
    Tuner(make_trainer(freezer, max_epochs=1)).lr_find(model, num_training=15)
    assert not model.was_trainable and model.spare.requires_grad and not vars(freezer)


def test_loaders_keep_their_position_generator_and_epoch():
    class Endless:
        def __init__(self):
            self.state = {"at": [0]}

        def __iter__(self):
            while True:
                self.state["at"][0] += 1
                yield torch.ones(2)

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    rows, generator, endless = torch.ones(4), torch.Generator().manual_seed(0), Endless()
    sampler, before = torch.utils.data.DistributedSampler(rows, 1, 0), generator.get_state()
    for loader in (endless, DataLoader(rows, sampler=sampler, generator=generator)):
        Tuner(make_trainer(max_epochs=1)).lr_find(Bowl(), loader, num_training=15)
    assert endless.state == {"at": [0]} and sampler.epoch == 0 and torch.equal(generator.get_state(), before)


def test_plain_attributes_are_put_back_or_named():
    class Counting(Bowl):
        def on_train_batch_end(self, *args):
            self.hidden, self.saved, self.loose = self.w.detach() + 1, self.saved + 1, self.loose + 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["saved"] = self.saved

        def on_load_checkpoint(self, checkpoint):
            self.saved = checkpoint["saved"]

    model = Counting()
    model.hidden, model.saved, model.loose = None, 0, 0
    with pytest.warns(UserWarning, match=r"the module's \['loose'\]"):
        Tuner(make_trainer(max_epochs=1)).lr_find(model, num_training=15)
    assert (model.hidden, model.saved) == (None, 0)


def test_a_stateful_dataloader_goes_on_as_if_there_was_no_search():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run(*callbacks, tuned=False):
        model, data, trainer = seeded(Net), Data(), make_trainer(*callbacks, max_epochs=3)
        data.setup("fit")
        loader = stateful(data.rows, 4, shuffle=True)
        if tuned:
            Tuner(trainer).lr_find(model, loader, num_training=11, update_attr=False)
        return fitted(model, loader, trainer=trainer)

    assert run() == run(tuned=True) == run(AtEpoch("rate", 1, update_attr=False))


def test_lightning_trains_differently_after_a_search():
    def orders(library):
        kit = kit_for(library)
        for searching in (False, True):
            model, loader = kit.Tally(), numbers(range(8), shuffle=True, generator=torch.Generator().manual_seed(0))
            if searching:
                tuner = pytest.importorskip(f"{library}.tuner").Tuner(kit.make_trainer(max_epochs=1))
                tuner.lr_find(model, loader, num_training=3, update_attr=False)
            kit.make_trainer(max_epochs=1).fit(model, loader)
            yield model.seen[-8:]

    assert operator.eq(*orders("truestep")) and operator.ne(*orders("lightning.pytorch"))
