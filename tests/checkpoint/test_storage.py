"""Local files: atomic, synced, and named in every error."""

import errno
import io
import os
import resource
import signal
import stat
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from truestep.checkpoint import atomic, storage
from truestep.utilities.exceptions import InvalidArgument


def state(step, size=100):
    return {"step": step, "weight": torch.arange(size, dtype=torch.float32) + step, "random": bytes(range(256)) * 20}


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["new/folders/a.ckpt", "a::b [0]*.ckpt", "é" * 125 + ".ckpt", "a.safetensors"])
def test_round_trip_opens_with_plain_torch(name):
    storage.save(state(1), name)
    with open(name, "rb") as file:
        plain = torch.load(file, weights_only=True)
    for loaded in (plain, storage.load(name), storage.load(Path(name), lazy=True)):
        assert torch.equal(loaded["weight"], state(1)["weight"])
        assert loaded["random"] == state(1)["random"]
    assert os.listdir(Path(name).parent) == [Path(name).name]


def test_loads_open_files_and_streams():
    storage.save(state(1), "a.ckpt")
    content = Path("a.ckpt").read_bytes()
    after_a_header = io.BytesIO(b"head" + content)
    after_a_header.seek(4)
    read, write = os.pipe()
    os.write(write, content)
    os.close(write)
    with open("a.ckpt", "rb") as file, open(read, "rb") as pipe:
        for source in (file, io.BytesIO(content), after_a_header, pipe):
            assert storage.load(source)["step"] == 1
            assert not source.closed


def test_map_location():
    storage.save(state(1), "a.ckpt")
    assert storage.load("a.ckpt", "meta")["weight"].is_meta
    with pytest.raises(RuntimeError, match=r"a\.ckpt.*nowhere") as caught:
        storage.load("a.ckpt", "nowhere")
    assert not isinstance(caught.value, storage.DamagedCheckpointError)


def test_file_is_synced_before_the_rename_and_its_folder_after(monkeypatch):
    events, fsync = [], os.fsync

    def spy(descriptor):
        events.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), os.path.exists("new/a.ckpt")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    storage.save(state(1), "new/a.ckpt")
    assert events == [(True, False), (False, False), (True, True)]


def test_save_streams():
    checkpoint = state(1, size=5_000_000)
    storage.save(state(0), "a.ckpt")
    tracemalloc.start()
    storage.save(checkpoint, "a.ckpt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert torch.equal(storage.load("a.ckpt")["weight"], checkpoint["weight"])


@pytest.mark.parametrize("room", [10, 9000, 100_000, -10])
@pytest.mark.parametrize("copied", [False, True])
def test_full_disk_raises_and_keeps_the_old_file(room, copied):
    storage.save(state(1), "ck/a.ckpt")
    storage.save(state(2, size=50_000), "large.ckpt")
    expected = pytest.raises(OSError, match=r"ck/a\.ckpt: File too large")
    with expected as caught, file_size_limit(room % os.path.getsize("large.ckpt")):
        storage.copy("large.ckpt", "ck/a.ckpt") if copied else storage.save(state(2, size=50_000), "ck/a.ckpt")
    assert caught.value.errno == errno.EFBIG
    assert os.listdir("ck") == ["a.ckpt"]
    assert storage.load("ck/a.ckpt")["step"] == 1


def test_unpicklable_value_keeps_the_old_file():
    storage.save(state(1), "a.ckpt")
    with pytest.raises(TypeError, match=r"a\.ckpt.*generator"):
        storage.save({"bad": (x for x in ())}, "a.ckpt")
    assert os.listdir() == ["a.ckpt"]
    assert storage.load("a.ckpt")["step"] == 1


def test_what_a_killed_save_left_is_swept_by_the_next():
    storage.save(state(1), "a.ckpt")
    program = (
        "import os, signal, torch; from truestep.checkpoint import storage\n"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)\n"
        "storage.save({'step': 2}, 'a.ckpt')"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    (left,) = set(os.listdir()) - {"a.ckpt"}
    assert "ckpt" not in left
    assert storage.load("a.ckpt")["step"] == 1
    storage.save(state(3), "b.ckpt")
    assert sorted(os.listdir()) == ["a.ckpt", "b.ckpt"]


def test_sweep_spares_live_writers_and_other_files():
    recent, old = (f".truestep-00000000-{digit * 16}.tmp" for digit in "12")  # from another host
    for name in (recent, old, ".mine.tmp"):
        Path(name).touch()
    with atomic.replacing("slow") as sink:
        sink.write(b"slow")
        for name in set(os.listdir()) - {recent}:
            os.utime(name, (0, 0))
        storage.save(state(1), "a.ckpt")
    assert set(os.listdir()) == {recent, ".mine.tmp", "a.ckpt", "slow"}


def test_permissions_follow_the_umask_or_the_old_file():
    Path("plain").touch()
    storage.save(state(1), "a.ckpt")
    assert os.stat("a.ckpt").st_mode == os.stat("plain").st_mode
    os.chmod("a.ckpt", 0o600)
    storage.save(state(2), "a.ckpt")
    assert stat.S_IMODE(os.stat("a.ckpt").st_mode) == 0o600


def test_copy_is_independent():
    storage.save(state(1), "a.ckpt")
    storage.copy("a.ckpt", "new/b.ckpt")
    assert Path("a.ckpt").read_bytes() == Path("new/b.ckpt").read_bytes()
    Path("a.ckpt").write_bytes(b"")
    assert storage.load("new/b.ckpt")["step"] == 1


def test_links_are_relative_and_are_replaced_not_followed():
    storage.save(state(1), "run/a.ckpt")
    storage.save(state(2), "run/last.ckpt")
    storage.link("run/a.ckpt", "run/last.ckpt")
    assert os.readlink("run/last.ckpt") == "a.ckpt"
    storage.save(state(3), "run/last.ckpt")
    assert [storage.load(f"run/{name}.ckpt")["step"] for name in ("a", "last")] == [1, 3]


def test_link_never_replaces_its_own_source():
    storage.save(state(1), "a.ckpt")
    storage.link("a.ckpt", "last.ckpt")
    storage.link("a.ckpt", "a.ckpt")
    storage.link("last.ckpt", "a.ckpt")
    assert storage.load("last.ckpt")["step"] == 1


def test_remove_and_exists_look_at_the_link_itself():
    storage.save(state(1), "a.ckpt")
    storage.link("a.ckpt", "one.ckpt")
    storage.link("a.ckpt", "two.ckpt")
    storage.remove("one.ckpt")
    assert (storage.exists("one.ckpt"), storage.exists("a.ckpt")) == (False, True)
    storage.remove("a.ckpt")
    storage.remove("a.ckpt")
    assert storage.exists("two.ckpt")


def test_wrong_targets_and_arguments_are_named():
    os.mkdir("folder")
    os.mkfifo("pipe")
    for path, cause in [("folder", "a folder"), ("pipe", "pipe or socket"), ("pipe/a.ckpt", "Not a directory")]:
        with pytest.raises(OSError, match=f"{path}: .*{cause}"):
            storage.save(state(1), path)
    for call in (storage.load, lambda path: storage.copy(path, "b"), lambda path: storage.link(path, "b")):
        with pytest.raises(FileNotFoundError, match=r"missing\.ckpt"):
            call("missing.ckpt")
    with pytest.raises(InvalidArgument, match="storage_options"):
        storage.save(state(1), "a.ckpt", {"anon": True})
    with pytest.raises(InvalidArgument, match="'False'"):
        storage.load("a.ckpt", weights_only="False")
    with pytest.raises(InvalidArgument, match="binary"):
        storage.load(io.StringIO())
    assert sorted(os.listdir()) == ["folder", "pipe"]
