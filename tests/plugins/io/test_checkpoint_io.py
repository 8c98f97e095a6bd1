import copy
import inspect
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from truestep.checkpoint import storage
from truestep.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from truestep.utilities.exceptions import InvalidArgument


class InMemory(CheckpointIO):
    """Only the abstract methods, as they were before `weights_only`."""

    def __init__(self):
        self.kept = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.kept[path] = checkpoint

    def load_checkpoint(self, path, map_location=None):
        return self.kept[path]

    def remove_checkpoint(self, path):
        del self.kept[path]


class Gated(TorchCheckpointIO):
    """Saves only once the gate is open."""

    def __init__(self):
        self.gate, self.saved, self.addresses = threading.Event(), [], set()

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.gate.wait(30)
        self.saved.append(path)
        if "x" in checkpoint:
            self.addresses.add(checkpoint["x"].data_ptr())
        super().save_checkpoint(checkpoint, path, storage_options)


class CountsPickling:
    count = 0

    def __reduce__(self):
        CountsPickling.count += 1
        return set, ()

    def __deepcopy__(self, memo):
        return self


def test_interface_is_lightnings():
    from lightning.pytorch.plugins import io as theirs

    assert CheckpointIO.__abstractmethods__ == theirs.CheckpointIO.__abstractmethods__
    for kind in (CheckpointIO, TorchCheckpointIO):
        for name in (*CheckpointIO.__abstractmethods__, "teardown"):
            ours, expected = (inspect.signature(getattr(k, name)) for k in (kind, getattr(theirs, kind.__name__)))
            assert list(ours.parameters) == list(expected.parameters)


@pytest.mark.parametrize("wrap", [lambda plugin: plugin, AsyncCheckpointIO], ids=["direct", "background"])
class TestEitherWay:
    def test_copy_serialises_once(self, wrap, monkeypatch):
        monkeypatch.setattr(CountsPickling, "count", 0)
        plugin, checkpoint = wrap(TorchCheckpointIO()), {"x": CountsPickling()}
        plugin.save_checkpoint(checkpoint, "best.ckpt")
        plugin.copy_checkpoint(checkpoint, "best.ckpt", "last.ckpt")
        plugin.link_checkpoint("best.ckpt", "link.ckpt")
        assert plugin.load_checkpoint("last.ckpt") == {"x": set()}
        assert (CountsPickling.count, os.readlink("link.ckpt")) == (1, "best.ckpt")

    def test_subclass_sees_every_save(self, wrap):
        inner = Gated()
        inner.gate.set()
        plugin = wrap(inner)
        plugin.save_checkpoint({"step": 1}, "best.ckpt")
        plugin.copy_checkpoint({"step": 1}, "best.ckpt", "last.ckpt")
        assert plugin.load_checkpoint("last.ckpt") == {"step": 1}
        assert inner.saved == ["best.ckpt", "last.ckpt"]

    def test_plugin_with_only_the_abstract_methods(self, wrap):
        inner = InMemory()
        plugin = wrap(inner)
        plugin.save_checkpoint({"step": 1}, "a")
        plugin.copy_checkpoint({"step": 1}, "a", "b")
        plugin.link_checkpoint("a", "c")
        plugin.remove_checkpoint("a")
        assert plugin.load_checkpoint("b") == {"step": 1}
        assert (list(inner.kept), os.listdir()) == (["b", "c"], [])


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_background_save_holds_the_values_of_the_moment():
    inner, layer = Gated(), torch.nn.Linear(2, 2)
    plugin, base = AsyncCheckpointIO(inner), torch.arange(6.0)
    with torch.inference_mode():
        inferred = torch.ones(2)
    tensors = {"base": base, "view": base[2:].view(2, 2).T, "tied": layer.weight.detach(), "inferred": inferred}
    tensors |= {"loss": layer.bias * 2, "conj": torch.tensor([1j]).conj(), "empty": torch.zeros(0, 2)}
    tensors |= {"sparse": torch.eye(2).to_sparse(), "half": torch.ones(2, dtype=torch.bfloat16)}
    expected, history = {name: repr(tensor.detach()) for name, tensor in tensors.items()}, [1]
    plugin.save_checkpoint({**tensors, "layer": layer, "history": history}, "a.ckpt")
    base.add_(1)
    layer.weight.data.add_(1)
    history.append(2)
    inner.gate.set()
    loaded = plugin.load_checkpoint("a.ckpt")
    assert {name: repr(loaded[name].detach()) for name in tensors} == expected
    assert loaded["history"] == [1]
    assert loaded["view"].data_ptr() == loaded["base"][2:].data_ptr()
    assert loaded["layer"].weight.data_ptr() == loaded["tied"].data_ptr()
    assert isinstance(loaded["layer"].weight, torch.nn.Parameter) and loaded["layer"].weight.requires_grad


def test_at_most_two_copies_exist_and_their_buffers_are_reused():
    inner = Gated()
    plugin, weight = AsyncCheckpointIO(inner), torch.zeros(1000)
    plugin.save_checkpoint({"x": weight}, "0.ckpt")
    plugin.save_checkpoint({"x": weight.add_(1)}, "1.ckpt")
    threading.Timer(0.05, inner.gate.set).start()
    for step in range(2, 8):
        plugin.save_checkpoint({"x": weight.add_(1)}, f"{step}.ckpt")
        assert storage.exists(f"{step - 2}.ckpt")
    assert [plugin.load_checkpoint(f"{step}.ckpt")["x"].mean() for step in range(8)] == list(range(8))
    assert len(inner.addresses) == 2


def test_tensors_that_a_plugin_keeps_are_never_overwritten():
    plugin, weight = AsyncCheckpointIO(InMemory()), torch.zeros(3)
    for step in range(4):
        plugin.save_checkpoint({"x": weight.fill_(step)}, str(step))
        plugin.wait()
    assert [plugin.load_checkpoint(str(step))["x"].mean() for step in range(4)] == [0, 1, 2, 3]


def test_exists_counts_queued_work():
    storage.save({}, "old.ckpt")
    inner = Gated()
    plugin = AsyncCheckpointIO(inner)
    plugin.save_checkpoint({}, "new.ckpt")
    plugin.remove_checkpoint("old.ckpt")
    plugin.check()
    assert (plugin.exists(os.path.abspath("new.ckpt")), plugin.exists("old.ckpt")) == (True, False)
    assert os.listdir() == ["old.ckpt"]
    inner.gate.set()
    plugin.teardown()
    assert os.listdir() == ["new.ckpt"]


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("wait", ()),
        ("check", ()),
        ("teardown", ()),
        ("save_checkpoint", ({}, "c")),
        ("remove_checkpoint", ["old.ckpt"]),
    ],
)
def test_failed_save_raises_once_and_drops_what_was_queued_behind_it(method, args):
    storage.save({}, "old.ckpt")
    inner = Gated()
    plugin = AsyncCheckpointIO(inner)
    plugin.save_checkpoint({}, "old.ckpt/new.ckpt")
    plugin.remove_checkpoint("old.ckpt")
    inner.gate.set()
    for thread in threading.enumerate():
        if thread.name == "truestep-checkpoint":
            thread.join()
    with pytest.raises(NotADirectoryError, match=r"new\.ckpt"):
        getattr(plugin, method)(*args)
    assert plugin.exists("old.ckpt")
    plugin.save_checkpoint({}, "later.ckpt")
    plugin.wait()
    assert sorted(os.listdir()) == ["later.ckpt", "old.ckpt"]


def test_survives_pickling_copying_and_teardown():
    plugin = AsyncCheckpointIO()
    plugin.save_checkpoint({"x": torch.zeros(100_000)}, "a.ckpt")
    pickled, twin = pickle.dumps(plugin), copy.deepcopy(plugin)
    plugin.teardown()
    assert len(pickled) < 1000
    for step, each in enumerate([plugin, twin, pickle.loads(pickled)]):
        each.save_checkpoint({"step": step}, "a.ckpt")
        assert each.load_checkpoint("a.ckpt") == {"step": step}


def test_queue_is_finished_when_the_program_ends():
    program = (
        "import os, torch; from truestep.plugins.io import AsyncCheckpointIO\n"
        "plugin = AsyncCheckpointIO()\n"
        "for name in 'ab': plugin.save_checkpoint({'x': torch.ones(2_000_000)}, name)\n"
        "os.mkdir('elsewhere'); os.chdir('elsewhere')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert storage.load("b")["x"].sum() == 2_000_000


def test_wrong_inner_plugin_is_refused():
    with pytest.raises(InvalidArgument, match="checkpoint_io"):
        AsyncCheckpointIO(TorchCheckpointIO)


def test_flipped_bit_that_lightning_loads_is_refused():
    from lightning.pytorch.plugins import io as theirs

    weight = torch.full((8,), 0.3)
    theirs.TorchCheckpointIO().save_checkpoint({"x": weight}, "a.ckpt")
    content = bytearray(Path("a.ckpt").read_bytes())
    content[content.index(bytes(weight.untyped_storage()))] ^= 1
    Path("a.ckpt").write_bytes(content)
    assert not torch.equal(theirs.TorchCheckpointIO().load_checkpoint("a.ckpt")["x"], weight)
    with pytest.raises(storage.DamagedCheckpointError, match=r"a\.ckpt"):
        TorchCheckpointIO().load_checkpoint("a.ckpt")


def test_storage_options_that_lightning_refuses_reach_the_filesystem():
    from lightning.pytorch.plugins import io as theirs

    url = "simplecache::memory://options/a.ckpt"
    options = {"simplecache": {"cache_storage": os.path.abspath("cache")}}
    with pytest.raises(TypeError):
        theirs.TorchCheckpointIO().save_checkpoint({"step": 1}, url, options)
    TorchCheckpointIO().save_checkpoint({"step": 1}, url, options)
    assert TorchCheckpointIO().load_checkpoint(url) == {"step": 1}
    assert os.listdir() == ["cache"]
