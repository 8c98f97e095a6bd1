"""One training program, written once and run on either library."""

import importlib
import inspect
import random
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

LIBRARIES = ("lightning.pytorch", "truestep")
MODULE_ONLY_HOOKS = [
    "prepare_data",
    "configure_model",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    "lr_scheduler_step",
    "on_validation_model_eval",
    "on_validation_model_zero_grad",
    "on_test_model_eval",
    "on_predict_model_eval",
]


def row(index, noisy):
    x = torch.sin(torch.arange(1.0, 5.0) * (index + 1))
    if noisy:
        x = x + 0.1 * (torch.randn(4) + random.random() + float(np.random.rand()))
    return x, index % 3


class Rows(Dataset):
    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index, self.noisy)


class Stream(IterableDataset):
    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __iter__(self):
        return (row(index, self.noisy) for index in range(self.count))


@dataclass
class Config:
    trainer: dict = field(default_factory=dict)
    batches: int = 6
    short_last_batch: bool = False
    data: str = "shuffled"
    val_data: str | None = "one"
    workers: int = 0
    persistent: bool = False
    optimizer: str = "sgd"
    scheduler: str | None = None
    manual: bool = False
    traced_module_hooks: bool = True
    datamodule: bool = False
    saver: dict | None = None
    stopper: dict | None = None
    stop_at_step: int | None = None
    skip_batch: int | None = None
    lr_monitor: bool = False
    afterwards: tuple = ()


def loaders(config, kind):
    options = {"batch_size": 4, "num_workers": config.workers, "persistent_workers": config.persistent}
    if kind != "train":
        return {
            "one": lambda: DataLoader(Rows(10, True), **options),
            "two": lambda: [DataLoader(Rows(10), 4, shuffle=True), DataLoader(Rows(5, True), 4)],
            "stream": lambda: DataLoader(Stream(10, True), 4),
            "mixed": lambda: {"a": DataLoader(Stream(6, True), 4), "b": DataLoader(Rows(5), 4)},
        }[config.val_data or "one"]()
    rows = 4 * config.batches - config.short_last_batch
    if config.data == "stream":
        return DataLoader(Stream(rows, True), 4)
    generator = torch.Generator().manual_seed(3) if config.data == "own generator" else None
    main = DataLoader(Rows(rows, True), shuffle=True, generator=generator, **options)
    return {"main": main, "side": [DataLoader(Rows(8, True), 4, shuffle=True)]} if config.data == "combined" else main


def traced(name, who, trace, call=None):
    def hook(self, *args, **kwargs):
        trainer = args[0] if who == "callback" else self.trainer
        indices = [value for value in (*args, *kwargs.values()) if type(value) is int]
        trace.append((who, name, trainer.current_epoch, trainer.global_step, str(trainer.state.stage.value), *indices))
        return call(self, *args, **kwargs) if call else None

    if call:
        hook.__signature__ = inspect.signature(call)
    return hook


def build_model(lib, config, trace):
    class Model(lib.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.first, self.tied = nn.Linear(4, width), nn.Linear(width, width)
            self.rest = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3))
            self.train_accuracy, self.accuracy = (torchmetrics.Accuracy("multiclass", num_classes=3) for _ in "ab")
            self.automatic_optimization = not config.manual

        def forward(self, x):
            return self.rest(self.tied(self.tied(self.first(x)).tanh()))

        def loss(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            parts = [batch["main"], *batch["side"]] if isinstance(batch, dict) else [batch]
            loss = sum(self.loss(part) for part in parts)
            self.log("loss", loss, on_epoch=True, prog_bar=True, batch_size=len(parts[0][0]))
            self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
            self.log("unlogged", 0.1, logger=False)
            if batch_idx == 1:
                self.log("rare", batch_idx)
            self.train_accuracy(self(parts[0][0]).float(), parts[0][1])
            self.log("train_accuracy", self.train_accuracy, on_epoch=True)
            if self.global_step == config.stop_at_step:
                self.trainer.should_stop = True
            if not config.manual:
                return None if batch_idx == config.skip_batch else {"loss": loss, "extra": 1}
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(self.loss(parts[0]))
                    optimizer.step()
            if self.trainer.is_last_batch and config.scheduler:
                self.lr_schedulers().step()
            return None

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val", self.loss(batch) + torch.rand(()), on_step=True)
            self.log("count", len(batch[0]), reduce_fx="sum")
            if not dataloader_idx:
                self.accuracy.update(self(batch[0]).float(), batch[1])
                self.log("score", self.loss(batch), add_dataloader_idx=False)
                self.log("accuracy", self.accuracy)

        test_step = validation_step

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0])

        def on_validation_epoch_end(self):
            self.log("summary", 0.1 * self.current_epoch)

        def on_train_epoch_end(self):
            trace.append(("visible", sorted(self.trainer.callback_metrics)))
            self.log("weight", self.first.weight.sum())

        def configure_optimizers(self):
            make = {
                "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9),
                "adam": lambda p: torch.optim.AdamW(p, 0.01),
                "lbfgs": lambda p: torch.optim.LBFGS(p, 0.01, max_iter=3),
            }[config.optimizer]
            if config.manual:
                optimizers = [make(self.first.parameters()), make(self.rest.parameters())]
                return optimizers, [lr_scheduler.StepLR(optimizers[0], 1, 0.5)] * bool(config.scheduler)
            optimizer = make(self.parameters())
            if config.scheduler == "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1)
                return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss"}
            if config.scheduler:
                return [optimizer], [
                    {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": config.scheduler}
                ]
            return optimizer

    shared = [name for name in callback_hooks(lib) if hasattr(Model, name)]
    for name in (shared + MODULE_ONLY_HOOKS) * config.traced_module_hooks:
        setattr(Model, name, traced(name, "module", trace, getattr(Model, name)))
    return Model()


def callback_hooks(lib):
    # The saves move, by design, and Lightning has no hook for a window's end.
    left_out = ("on_save_checkpoint", "on_window_end")
    return ["setup", "teardown", *(name for name in dir(lib.Callback) if name[:3] == "on_" and name not in left_out)]


def run_program(library, config, root):
    lib = importlib.import_module(library)
    trace, rows, root = [], [], Path(root) / library

    class Recorder(lib.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            rows.append((step, {name: float(value) for name, value in metrics.items()}))
            super().log_metrics(metrics, step)

    class Data(lib.LightningDataModule):
        pass

    def loader_hook(kind):
        def hook(self):
            trace.append(("data", kind, self.trainer.current_epoch, float(torch.rand(()))))
            return loaders(config, kind)

        return hook

    for kind in ("train", "test", "predict", *(["val"] if config.val_data else [])):
        setattr(Data, f"{kind}_dataloader", loader_hook(kind))
    tracer = type("Tracer", (lib.Callback,), {name: traced(name, "callback", trace) for name in callback_hooks(lib)})
    callbacks = [tracer()]
    callbacks += [lib.callbacks.ModelCheckpoint(**config.saver)] if config.saver is not None else []
    callbacks += [lib.callbacks.EarlyStopping(**config.stopper)] if config.stopper else []
    callbacks += [lib.callbacks.LearningRateMonitor()] * config.lr_monitor

    lib.seed_everything(11, workers=True, verbose=False)
    model = build_model(lib, config, trace)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {**quiet, "enable_checkpointing": config.saver is not None, **config.trainer}
    trainer = lib.Trainer(default_root_dir=root, logger=Recorder(root), callbacks=callbacks, **options)

    def fit():
        if config.datamodule:
            trainer.fit(model, Data())
        else:
            trainer.fit(model, loaders(config, "train"), loaders(config, "val") if config.val_data else None)

    fit()
    results = [{name: float(value) for name, value in trainer.callback_metrics.items()}]
    predictions = []
    for call in config.afterwards:
        if call == "fit":
            trainer.fit_loop.max_epochs = trainer.current_epoch + 1
            fit()
        elif call == "predict":
            predictions = trainer.predict(model, loaders(config, call))
        else:
            results += getattr(trainer, call)(model, loaders(config, call), verbose=False)
    files = sorted(root.rglob("*.ckpt"))
    checkpoints = [torch.load(path, weights_only=False) for path in files]
    return {
        "trace": trace,
        "counters": (trainer.current_epoch, trainer.global_step, torch.rand(()).item()),
        "files": sorted(str(path.relative_to(root)) for path in root.rglob("*.*") if path.suffix != ".jsonl"),
        "keys": [
            (c["epoch"], c["global_step"], sorted(set(c) - {"truestep"}), list(c["callbacks"])) for c in checkpoints
        ],
        "tensors": (model.state_dict(), predictions, [c["state_dict"] for c in checkpoints]),
        "rows": rows,
        "results": results,
    }


def assert_parity(config, root):
    theirs, ours = (run_program(library, config, root) for library in LIBRARIES)
    for position, (expected, found) in enumerate(zip(theirs["trace"], ours["trace"], strict=False)):
        assert found == expected, f"{found}, not {expected}, after {theirs['trace'][position - 1]}"
    for part in ("trace", "counters", "files", "keys"):
        assert ours[part] == theirs[part], f"{part}: {ours[part][-4:]}, not {theirs[part][-4:]}"
    torch.testing.assert_close(ours["tensors"], theirs["tensors"], rtol=0, atol=0, equal_nan=True)
    # Epoch means differ in their last bits, because ours are summed in a wider type.
    tolerance = 2e-2 if "16" in str(config.trainer.get("precision")) else 1e-5
    for (step, found), (their_step, expected) in zip_longest(ours["rows"], theirs["rows"], fillvalue=(None, {})):
        assert (step, sorted(found)) == (their_step, sorted(expected)), (
            f"{step} {sorted(found)}, not {their_step} {sorted(expected)}"
        )
    for found, expected in zip(
        [row for _, row in ours["rows"]] + ours["results"],
        [row for _, row in theirs["rows"]] + theirs["results"],
        strict=True,
    ):
        assert found == pytest.approx(expected, rel=tolerance, nan_ok=True), f"{found}, not {expected}"
