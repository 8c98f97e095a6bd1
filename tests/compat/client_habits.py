"""What libraries built on Lightning do with it. test_switch.py runs this file on Lightning and under `truestep run`."""

import importlib.metadata
import inspect
import io
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.cloud_io import _atomic_save, _load
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from tests.kit import kit_for, names_in, ones

Tally = kit_for("lightning.pytorch").Tally
SWITCHED = os.environ["EXPECTED_LIBRARY"] == "truestep"
only_switched = pytest.mark.skipif(not SWITCHED, reason="about the switch itself")


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 3, "num_sanity_val_steps": 0, **quiet, **options})


def test_the_library_is_the_expected_one():
    assert pl.Trainer.__module__.partition(".")[0] == os.environ["EXPECTED_LIBRARY"]


def test_versions_are_lightnings():
    assert lightning.__version__ == pl.__version__ == importlib.metadata.version("lightning") == "2.6.6"


def test_submodules_need_no_import():
    assert lightning.pytorch.callbacks.early_stopping.EarlyStopping is EarlyStopping
    assert issubclass(pl.utilities.warnings.PossibleUserWarning, UserWarning)


def test_a_trainer_subclass_reads_the_signature_and_keeps_attributes():
    class Library(pl.Trainer):
        def __init__(self, **config):
            known = inspect.signature(pl.Trainer.__init__).parameters
            super().__init__(**{name: value for name, value in config.items() if name in known})
            self._model = config["model"]

    trainer = Library(max_epochs=7, accelerator="cpu", model="mine")
    assert (trainer.max_epochs, trainer._model) == (7, "mine")
    assert isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy)
    assert not isinstance(trainer.strategy, pl.strategies.DDPStrategy | pl.strategies.DeepSpeedStrategy)
    assert not isinstance(trainer.accelerator, pl.accelerators.CUDAAccelerator | pl.accelerators.XLAAccelerator)
    assert isinstance(trainer.progress_bar_callback, pl.callbacks.ProgressBar)
    assert not pl.accelerators.XLAAccelerator.is_available()


def test_the_source_of_a_renamed_class_is_found():
    assert inspect.getsourcelines(EarlyStopping)[0][0].startswith("class EarlyStopping")


def test_a_callback_loads_through_an_allow_list_of_lightnings_paths():
    allowed = {"lightning.pytorch.callbacks.early_stopping", "lightning.fabric.utilities.data", "collections"}

    class Restricted(pickle.Unpickler):
        def find_class(self, module, name):
            assert module in allowed or module.startswith("torch"), (module, name)
            return super().find_class(module, name)

    stopping, model = EarlyStopping("score", mode="max", patience=1), Tally()
    model.save_hyperparameters({"width": 3})
    make_trainer(callbacks=[stopping]).fit(model, ones(2), ones(1))
    if not SWITCHED:
        del stopping.log, stopping.log_dict  # Lightning's would bring the whole module into the pickle.
    loaded, hparams = Restricted(io.BytesIO(pickle.dumps([stopping, model.hparams]))).load()
    assert (loaded.stopped_epoch, loaded.best_score.item(), hparams.width) == (1, -2, 3)


def test_callbacks_that_lightning_pickled_still_work():
    stopping, saving, *bars = pickle.loads(Path(os.environ["PICKLED_BY_LIGHTNING"]).read_bytes())
    assert (stopping.min_delta, saving.best_model_path) == (-0.5, "earlier.ckpt")
    model = Tally(score=lambda w: max(-w / 2, -2 - w / 100))
    make_trainer(callbacks=[stopping, saving, bars[0]], max_epochs=9, enable_progress_bar=True).fit(
        model, ones(2), ones(1)
    )
    assert (model.w.item(), names_in(saving.dirpath)) == (8, ["step=6.ckpt", "step=8.ckpt"])
    make_trainer(callbacks=[bars[1]], enable_progress_bar=True).fit(model, ones(2), ones(1))
    assert [bar.refresh_rate for bar in bars] == [2, 3]


class Attached(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        self.trainer = trainer


def test_a_callback_pickles_with_the_trainer_attached():
    callback = Attached()
    trainer = make_trainer(callbacks=[callback], enable_progress_bar=True, logger=True, limit_train_batches=2)
    trainer.fit(BoringModel())
    assert pickle.loads(pickle.dumps(callback)).trainer.global_step == 6


def test_a_checkpoint_may_be_a_buffer():
    trainer = make_trainer()
    trainer.fit(Tally(), ones(2))
    _atomic_save(_load(trainer.checkpoint_callback.best_model_path), "copy.ckpt")
    assert Tally.load_from_checkpoint(io.BytesIO(Path("copy.ckpt").read_bytes())).w.item() == 6
    assert trainer.strategy.load_checkpoint("copy.ckpt")["global_step"] == 6


@pytest.mark.parametrize("validates", [True, False])
def test_a_loader_hook_set_to_none_is_no_source(validates):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return ones(2)

        def val_dataloader(self):
            return ones(1)

    class Asking(Tally):
        def on_train_start(self):
            self.answers = [self.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()]
            self.answers.append(self.trainer.state.fn == "fit")

        def on_train_batch_start(self, batch, batch_idx):
            self.answers.append(self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    data, model = Data(), Asking()
    if not validates:
        data.val_dataloader = None
    make_trainer(max_epochs=1).fit(model, data)
    assert (model.answers, model.validated) == ([validates, True, 0, 1], [2] * validates)


def test_the_accelerator_connector():
    assert not make_trainer()._accelerator_connector.is_distributed
    assert make_trainer(devices=2)._accelerator_connector.is_distributed
    connector = _AcceleratorConnector(accelerator="cpu", devices=2)
    assert (connector._accelerator_flag, connector._devices_flag) == ("cpu", 2)


def test_registered_names_choose_the_hardware():
    class Mine(pl.accelerators.CPUAccelerator):
        pass

    @pl.strategies.StrategyRegistry.register("alone", device="cpu")
    class Alone(pl.strategies.SingleDeviceStrategy):
        pass

    pl.accelerators.AcceleratorRegistry.register("mine", Mine, description="the CPU again")
    assert type(make_trainer(accelerator="mine").accelerator) is Mine
    assert type(make_trainer(strategy="alone").strategy) is Alone
    assert {"ddp", "alone"} <= set(pl.strategies.StrategyRegistry.available_strategies())


def test_the_indices_of_predictions():
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            self.indices = trainer.predict_loop.epoch_batch_indices

    writer = Writer("epoch")
    make_trainer(callbacks=[writer]).predict(Tally(), ones(2, batch_size=2))
    assert writer.indices == [[[0, 1], [2, 3]]]


def test_an_override_of_update_best_and_save_wraps_or_skips_the_save():
    class Choosy(ModelCheckpoint):
        notes = []

        def _update_best_and_save(self, current, trainer, monitor_candidates):
            before = Path(self.best_model_path).name
            if monitor_candidates["epoch"] != 1:
                super()._update_best_and_save(current, trainer, monitor_candidates)
            self.notes.append((current.item(), before, names_in("out"), self._last_global_step_saved))

    make_trainer(callbacks=[Choosy("out", "{step}", "score")]).fit(Tally(), ones(2), ones(1))
    assert Choosy.notes == [
        (-2, "", ["step=2.ckpt"], 2),
        (-4, "step=2.ckpt", ["step=2.ckpt"], 2),
        (-6, "step=2.ckpt", ["step=6.ckpt"], 6),
    ]


def test_an_override_of_should_skip_saving_checkpoint_vetoes_a_save_or_asks_for_one():
    class Choosy(ModelCheckpoint):
        def _should_skip_saving_checkpoint(self, trainer):
            if trainer.state.fn == "validate":
                return False
            return trainer.global_step == 4 or super()._should_skip_saving_checkpoint(trainer)

    def make(folder):
        saving = Choosy(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        return make_trainer(callbacks=[saving], num_sanity_val_steps=1)

    make("fitted").fit(Tally(), ones(2), ones(1))
    make("validated").validate(Tally(), ones(1))
    assert (names_in("fitted"), names_in("validated")) == (["step=2.ckpt", "step=6.ckpt"], ["step=0.ckpt"])


def test_private_helpers_can_be_called():
    trainer = make_trainer()
    trainer.fit(Tally(), ones(2), ones(1))
    values = trainer.checkpoint_callback._monitor_candidates(trainer)
    assert {name: value.item() for name, value in values.items()} == {"score": -6, "epoch": 3, "step": 6}
    bar = pl.callbacks.TQDMProgressBar(refresh_rate=2)
    assert [bar._should_update(done, 3) for done in (1, 2, 3)] == [False, True, True]


@pytest.fixture
def heard():
    """The messages that reach a handler on each half's logger."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    for logger in loggers:
        logger.addHandler(handler)
    yield records
    for logger in loggers:
        logger.removeHandler(handler)


@pytest.mark.parametrize(
    ("name", "speak"),
    [
        ("lightning.pytorch", lambda: pl.utilities.rank_zero_info("hello")),
        ("lightning.pytorch.utilities.rank_zero", lambda: pl.utilities.rank_zero_info("hello")),
        ("lightning.pytorch.callbacks.early_stopping", None),
        ("lightning.fabric.utilities.seed", lambda: pl.seed_everything(1)),
    ],
)
def test_logging_is_configured_by_lightnings_names(heard, caplog, name, speak):
    stopping, trainer = EarlyStopping("score", verbose=True), make_trainer()
    speak = speak or (lambda: stopping._log_info(trainer, "hello", False))
    heard.clear()
    speak()
    with caplog.at_level(logging.ERROR, name):
        speak()
    assert len(heard) == 1


def test_the_top_logger_governs_both_halves(heard, caplog):
    with caplog.at_level(logging.ERROR, "lightning"):
        pl.utilities.rank_zero_info("hello")
    assert len(heard) == (0 if SWITCHED else 1)


@only_switched
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_are_switched(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(eval, ["__import__('lightning').Trainer.__module__"]).startswith("truestep.")


@only_switched
def test_children_are_switched_and_import_nothing_until_they_ask():
    script = "import sys; assert 'truestep' not in sys.modules; import lightning_fabric as f"
    script += "; assert f.seed_everything.__module__.startswith('truestep.')"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@only_switched
def test_what_is_lacking_says_so():
    with pytest.raises(ImportError, match=r"has no `lightning.Fabric`. Fabric is not supported"):
        from lightning import Fabric  # noqa: F401
    with pytest.raises(ImportError, match=r"truestep .* has no `lightning.pytorch.loops`"):
        import lightning.pytorch.loops.fit_loop  # noqa: F401
    assert not hasattr(pl.callbacks, "GPUStatsMonitor")
    assert not any("site-packages/lightning/" in str(vars(each).get("__file__")) for each in list(sys.modules.values()))


@only_switched
def test_what_could_not_be_honoured_is_refused():
    class Rescoring(ModelCheckpoint):
        def _update_best_and_save(self, current, trainer, monitor_candidates):
            super()._update_best_and_save(current + 1, trainer, monitor_candidates)

    class Adding(ModelCheckpoint):
        def _monitor_candidates(self, trainer):
            return {"score": torch.tensor(0.0)}

    for kind, message in [(Rescoring, "with the score that it was given"), (Adding, "_monitor_candidates")]:
        with pytest.raises(Exception, match=message):
            make_trainer(callbacks=[kind(monitor="score")]).fit(Tally(), ones(1), ones(1))
    with pytest.raises(AttributeError, match="only lets it be read"):
        make_trainer().predict_loop.predictions = []


@only_switched
def test_two_roots_in_one_process(heard, caplog):
    """Last, because the second root renames the classes."""
    import pytorch_lightning

    assert pytorch_lightning is not pl and pytorch_lightning.LightningModule is pl.LightningModule
    assert b"lightning_fabric.utilities.data" in pickle.dumps(pl.utilities.AttributeDict())
    pl.utilities.rank_zero_info("once")
    with caplog.at_level(logging.ERROR, "pytorch_lightning"):
        pl.utilities.rank_zero_info("never")
    assert [record.getMessage() for record in heard] == ["once"]
