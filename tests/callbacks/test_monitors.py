import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import accelerators as their_accelerators

from tests.callbacks.backbone import BOTH, OURS, saver
from tests.kit import Rows, Tally, make_trainer, ones
from truestep import accelerators
from truestep.callbacks import DeviceStatsMonitor, LambdaCallback, ThroughputMonitor, throughput_monitor
from truestep.utilities.exceptions import MisconfigurationException

FLAGS = [
    {"log_every_n_steps": 1},
    {"log_every_n_steps": 2, "num_sanity_val_steps": 2},
    {"log_every_n_steps": 2, "accumulate_grad_batches": 2},
    {"log_every_n_steps": 3, "val_check_interval": 2, "max_steps": 7},
]


def rows_of(kit, monitor, word, *, ckpt_path=None, callbacks=(), after=("test", "predict"), **flags):
    """The rows that have `word` in a name, with each value that depends on the machine left out."""
    model, logger = kit.Tally(), kit.Rows()
    model.flops_per_batch = 10
    trainer = kit.make_trainer(monitor, *callbacks, logger=logger, max_epochs=2, **flags)
    trainer.fit(model, ones(5, 2), [ones(3), ones(2)], ckpt_path=ckpt_path)
    for call in after:
        getattr(trainer, call)(model, [ones(3), ones(4)])
    counted = ("batches", "samples", "lengths", "epoch")
    rows = [(step, row) for step, row in logger.rows if word in next(iter(row))]
    return [(step, {name: row[name] if name.endswith(counted) else None for name in row}) for step, row in rows]


def throughput(kit):
    return kit.callbacks.ThroughputMonitor(len, lambda batch: 3 * len(batch), window_size=3)


@pytest.mark.parametrize("flags", FLAGS)
def test_device_rows_are_lightnings(flags):
    ours, theirs = (rows_of(kit, kit.callbacks.DeviceStatsMonitor(), "DeviceStats", **flags) for kit in BOTH)
    assert ours == theirs
    assert ours


@pytest.mark.parametrize("flags", [*FLAGS[:3], {"log_every_n_steps": 3, "max_steps": 7}])
def test_throughput_rows_are_lightnings(flags):
    ours, theirs = (rows_of(kit, throughput(kit), "/time", **flags) for kit in BOTH)
    assert ours == theirs
    assert ours


@pytest.mark.parametrize(
    ("make", "word"), [(lambda: throughput(OURS), "/time"), (DeviceStatsMonitor, "DeviceStats")], ids=["rate", "device"]
)
def test_a_resumed_run_writes_the_remaining_rows(make, word):
    flags = {"log_every_n_steps": 2, "after": ()}
    whole = rows_of(OURS, make(), word, callbacks=[saver(OURS)], **flags)
    for path in Path("saved").iterdir():
        rest = rows_of(OURS, make(), word, ckpt_path=path, **flags)
        assert rest == whole[len(whole) - len(rest) :]
        assert rest or path.name == "10-epoch.ckpt"


def test_totals_go_on_after_a_resume_and_restart_with_an_evaluation():
    for kit, expected in zip(BOTH, [(6, 1), (1, 6)], strict=True):
        rows_of(kit, throughput(kit), "/time", callbacks=[saver(kit)], after=())
        rows = rows_of(
            kit, throughput(kit), "/time", ckpt_path="saved/05-epoch.ckpt", after=["validate"], log_every_n_steps=1
        )
        first_trained = next(row["train/batches"] for _, row in rows if "train/batches" in row)
        assert (first_trained, rows[-7][1]["validate/batches"]) == expected


def test_each_validation_counts_its_rows_from_one():
    steps = [[step for step, _ in rows_of(kit, throughput(kit), "validate/time", **FLAGS[3])] for kit in BOTH]
    assert steps == [[3, 3, 3], [3, 8, 3]]


def test_rates_leave_out_the_time_of_validation(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(throughput_monitor, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    model, logger = Tally(), Rows()
    model.flops_per_batch = 10
    work = LambdaCallback(on_train_batch_start=taking(2), on_validation_batch_start=taking(100))
    monitor = ThroughputMonitor(len, window_size=2, available_flops=20, separator=".")
    make_trainer(work, monitor, logger=logger, max_epochs=2, log_every_n_steps=1).fit(model, ones(2, 6), ones(2))
    assert logger.of("train.time") == [(0, 2), (1, 4), (2, 6), (3, 8)]
    assert logger.of("train.device.samples_per_sec") == [(1, 3), (2, 3), (3, 3)]
    assert logger.of("train.device.mfu") == [(1, 0.25), (2, 0.25), (3, 0.25)]
    assert logger.of("validate.time") == [(1, 100), (2, 200)] * 2


@pytest.mark.parametrize(("name", "device"), [("CPUAccelerator", "cpu"), ("MPSAccelerator", "mps")])
def test_statistics_have_lightnings_names(name, device):
    ours, theirs = (
        getattr(home, name)().get_device_stats(torch.device(device)) for home in (accelerators, their_accelerators)
    )
    assert list(ours) == list(theirs)
    assert all(0 <= value <= 100 for value in ours.values())


def test_psutil_is_needed_only_for_cpu_statistics(monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert not rows_of(OURS, DeviceStatsMonitor(cpu_stats=False), "DeviceStats", log_every_n_steps=1)
    with pytest.raises(ModuleNotFoundError, match="pip install psutil"):
        rows_of(OURS, DeviceStatsMonitor(), "DeviceStats")


def test_device_statistics_need_a_logger():
    with pytest.raises(MisconfigurationException, match="logger=False"):
        make_trainer(DeviceStatsMonitor(), max_epochs=1).fit(Tally(), ones(1))
