"""Checkpoints of sharded models, as one file and as a folder."""

import contextlib
import io
import os
import pickle
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.distributed.sharded_kit import (
    STRATEGIES,
    Net,
    assert_same,
    fitted,
    loader,
    on_first_rank,
    on_ranks,
    trainer_for,
    weights,
)
from truestep import Callback
from truestep.callbacks import ModelCheckpoint
from truestep.checkpoint import storage
from truestep.commands.main import main
from truestep.plugins.io import AsyncCheckpointIO, TorchCheckpointIO


class SavesTwice(Callback):
    """At the first epoch's end, and after the next batch."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (name := f"{trainer.current_epoch}-{batch_idx}.ckpt") in ("0-2.ckpt", "1-0.ckpt"):
            trainer.save_checkpoint(name)


class Remembers(Net):
    """Training depends on a buffer that differs between the ranks."""

    def __init__(self, dropout=0.2):
        super().__init__(dropout)
        self.register_buffer("recent", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.recent.lerp_(batch[1].mean(), 0.5)
        return self.loss((batch[0], batch[1] - self.recent))


def command(*arguments):
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        return main(arguments), output.getvalue()


def shard_of(folder, name="__1_0.distcp"):
    return next(Path(folder).glob(f"shards-*/{name}"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("strategy", "background"), [("blocks", True), ("folders", False), ("tensor", True)])
@on_ranks(2)
def test_resume_is_exact_inside_a_window_too(strategy, background):
    def run(*callbacks, **options):
        plugin = AsyncCheckpointIO() if background else None
        options |= {"shuffle": True, "accumulate_grad_batches": 2, "plugins": plugin, "validates": True}
        return fitted(strategy, *callbacks, model=Remembers(), **options)

    whole = run(SavesTwice())
    assert os.path.isdir("0-2.ckpt") == (strategy != "blocks")
    for path in ("0-2.ckpt", "1-0.ckpt"):
        resumed = run(ckpt_path=path)
        assert_same(resumed, whole, 0)
        assert_same(dict(resumed.callback_metrics), dict(whole.callback_metrics), 0)


@pytest.mark.parametrize("writer", ["blocks", "folders", "tensor", "ddp"])
@on_ranks(2)
def test_any_layout_resumes_the_open_window_of_any_other(writer):
    def run(strategy, *callbacks, **options):
        # Every rank reads the same rows, so that a place in the data means the same in each layout.
        trainer = trainer_for(strategy, *callbacks, accumulate_grad_batches=2, use_distributed_sampler=False)
        trainer.fit(Net(), loader(trainer_for(None)), **options)
        return trainer

    run(writer, SavesTwice())
    alone = run(None)
    same_data = [None] if writer == "tensor" else ["fsdp", "ddp"]
    for reader in ("data" if writer == "tensor" else "tensor", None):
        assert_same(run(reader, ckpt_path="0-2.ckpt"), alone)
    for reader in same_data:
        assert_same(run(reader, ckpt_path="1-0.ckpt"), alone)


@pytest.mark.parametrize(
    ("strategy", "save_last", "background"),
    [("fsdp", True, False), ("folders", True, False), ("folders", "link", True)],
)
@on_ranks(2)
def test_top_k_best_and_last(strategy, save_last, background):
    class Scored(Net):
        def validation_step(self, batch, batch_idx):
            self.log("score", [3.0, 1.0, 2.0, 5.0, 6.0][self.current_epoch])

    def run(epochs):
        saver = ModelCheckpoint("out", "{epoch}", "score", save_top_k=2, save_last=save_last)
        options = {"max_epochs": epochs, "plugins": AsyncCheckpointIO() if background else None}
        return fitted(strategy, saver, model=Scored(), validates=True, ckpt_path="last", **options)

    assert run(4).global_step == 12
    assert sorted(os.listdir("out")) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    resumed = run(5)
    assert resumed.ckpt_path.endswith("last.ckpt")
    assert_same(resumed, fitted(None, max_epochs=5))
    assert strategy == "fsdp" or len(os.listdir("out/last.ckpt")) == 2
    resumed.test(dataloaders=loader(resumed), ckpt_path="best", verbose=False)
    assert_same(resumed, fitted(None))


@on_ranks(2)
def test_tensor_parallel_ranks_can_gather_one_file():
    trainer = fitted(STRATEGIES["tensor"](save_distributed_checkpoint=False), ModelCheckpoint("out", "a"), max_epochs=1)
    assert_same(dict(torch.load("out/a.ckpt", weights_only=True)["state_dict"]), trainer, 0)


@on_ranks(2)
def test_a_linked_last_folder_takes_no_space():
    fitted("folders", ModelCheckpoint("out", "best", save_last="link"), max_epochs=1)
    assert shard_of("out/best.ckpt").samefile(shard_of("out/last.ckpt"))


@on_ranks(2)
def test_last_changes_between_a_file_and_a_folder():
    def run(strategy, epochs):
        return fitted(strategy, ModelCheckpoint("out", save_last=True), max_epochs=epochs, ckpt_path="last")

    for epochs, strategy in enumerate(["blocks", "folders", "blocks"], 1):
        ours = run(strategy, epochs)
        assert os.path.isdir("out/last.ckpt") == (strategy == "folders")
        assert [name for name in os.listdir("out") if "last" in name] == ["last.ckpt"]
    assert_same(ours, fitted(None, max_epochs=3))


@on_ranks(2)
def test_folders_at_a_url():
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    class Shared(LocalFileSystem):
        protocol = "shared"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(os.fspath(path).removeprefix("shared://"))

    def run(epochs):
        saver = ModelCheckpoint(f"shared://{os.getcwd()}/out", "{epoch}", save_last="link")
        return fitted("folders", saver, max_epochs=epochs, ckpt_path="last")

    fsspec.register_implementation("shared", Shared, clobber=True)
    run(1)
    resumed = run(2)
    assert resumed.ckpt_path.startswith("shared://") and sorted(os.listdir("out")) == ["epoch=1.ckpt", "last.ckpt"]
    assert_same(resumed, fitted(None))
    assert command("inspect", resumed.ckpt_path)[0] == 0


class Unwritable:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise OSError("no space left")


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_failed_save_raises_on_every_rank_and_keeps_the_old_checkpoint(background):
    class Fails(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = Unwritable() if self.current_epoch else None

    plugin = AsyncCheckpointIO() if background else TorchCheckpointIO()
    with pytest.raises(OSError, match=r"last\.ckpt.*no space left"):
        fitted("folders", ModelCheckpoint("out", save_top_k=0, save_last=True), model=Fails(), plugins=plugin)
    assert_same(Net.load_from_checkpoint("out/last.ckpt"), fitted(None, max_epochs=1))


@on_ranks(2)
def test_a_rank_that_cannot_write_its_shard():
    import resource

    trainer = fitted("folders", max_epochs=1)
    trainer.save_checkpoint("kept.ckpt")
    before, limits = sorted(os.listdir("kept.ckpt")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if dist.get_rank() else limits)
    try:
        with pytest.raises(OSError, match=r"kept\.ckpt on rank 1"):
            trainer.save_checkpoint("kept.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert sorted(os.listdir("kept.ckpt")) == before
    assert_same(Net.load_from_checkpoint("kept.ckpt"), trainer, 0)


@pytest.mark.parametrize("damage", ["bit", "shard", "index", "meta"])
@on_ranks(2)
def test_damage_is_refused_by_name_and_last_passes_over_it(damage):
    def saver():
        return ModelCheckpoint("out", "{epoch}", save_top_k=-1)

    path, whole = "out/epoch=1.ckpt", fitted("folders", saver())
    name = {"index": ".metadata", "meta": "meta.pt"}.get(damage, "__1_0.distcp")
    file = Path(path, name) if damage == "meta" else shard_of(path, name)
    on_first_rank(lambda: flip_a_bit(file) if damage == "bit" else file.unlink())
    for strategy in ("folders", None):
        with pytest.raises(storage.DamagedCheckpointError, match=f"{path}.*{name}"):
            fitted(strategy, ckpt_path=path)
    for arguments in (["inspect", path], ["consolidate", path]):
        status, output = command(*arguments)
        assert status == 1 and name in output
    resumed = fitted("folders", saver(), ckpt_path="last")
    assert resumed.ckpt_path.endswith("epoch=0.ckpt")
    assert_same(resumed, whole, 0)


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("place", ["index", "bytes", "meta"])
@on_ranks(2)
def test_loading_runs_no_code(place):
    from torch.distributed.checkpoint import BytesStorageMetadata

    def add_object():
        meta, index = torch.load("a.ckpt/meta.pt"), shard_of("a.ckpt", ".metadata")
        contents = pickle.loads(index.read_bytes())
        contents.state_dict_metadata["0"] = BytesStorageMetadata() if place == "bytes" else Marker()
        if place == "meta":
            meta["extra"] = Marker()
        else:
            index.write_bytes(pickle.dumps(contents))
            meta["shards"]["files"][".metadata"] = zlib.crc32(index.read_bytes())
        torch.save(meta, "a.ckpt/meta.pt")

    fitted("folders", max_epochs=1).save_checkpoint("a.ckpt")
    on_first_rank(add_object)
    for strategy in ("folders", None):
        with pytest.raises(storage.UntrustedCheckpointError, match=r"a\.ckpt"):
            fitted(strategy, ckpt_path="a.ckpt")
    assert not Path("ran").exists()


@on_ranks(2)
def test_consolidate_and_inspect():
    trainer = fitted("folders", model=Net(seed=3))
    trainer.save_checkpoint("a.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    on_first_rank(lambda: shutil.move("a.ckpt", "moved [1].ckpt"))
    output = f"rank {dist.get_rank()}.ckpt"
    assert command("consolidate", "moved [1].ckpt/", output)[0] == 0
    assert_same(dict(torch.load(output, weights_only=True)["state_dict"]), weights(trainer), 0)
    assert_same(Net.load_from_checkpoint("weights.ckpt"), trainer, 0)
    assert_same(fitted(None, ckpt_path=output, max_epochs=3), fitted(None, model=Net(seed=3), max_epochs=3))
    assert "exists" in command("consolidate", "moved [1].ckpt", output)[1]
    assert "already one file" in command("consolidate", output)[1]
    status, text = command("inspect", "moved [1].ckpt")
    assert status == 0 and "every checksum matches" in text and "99 values in 12 tensors" in text
    assert "a world size of 2" in text


def test_a_folder_of_lightnings_says_how_to_convert_it():
    os.mkdir("theirs.ckpt")
    torch.save({"epoch": 0}, "theirs.ckpt/meta.pt")
    with pytest.raises(RuntimeError, match="consolidate_checkpoint"):
        storage.load("theirs.ckpt")


@pytest.mark.parametrize("strategy", ["blocks", "folders"])
@on_ranks(2)
def test_a_signal_to_one_rank_saves_all(strategy):
    class Signalled(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if (trainer.current_epoch, batch_idx, trainer.global_rank) == (1, 0, 1):
                os.kill(os.getpid(), signal.SIGTERM)

    def run(*callbacks, **options):
        return fitted(strategy, *callbacks, model=Remembers(), accumulate_grad_batches=2, **options)

    with pytest.raises(SystemExit, match="143"):
        run(Signalled(), ModelCheckpoint("out"))
    resumed = run(ModelCheckpoint("out"), ckpt_path="last")
    assert resumed.ckpt_path.endswith("interrupted.ckpt")
    assert_same(resumed, run(), 0)
