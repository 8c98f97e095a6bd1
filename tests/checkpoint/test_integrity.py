"""A damaged file is refused by name, or loads exactly what was saved."""

import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.serialization import config

from truestep.checkpoint import storage

SAVED = {"step": 7, "a": torch.arange(1.0, 9.0), "b": torch.arange(11.0, 19.0), "empty": torch.zeros(0)}


def plain(checkpoint):
    return {key: (v.dtype, v.tolist()) if torch.is_tensor(v) else v for key, v in checkpoint.items()}


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.fixture
def content():
    with config.patch({"save.compute_crc32": False}):
        storage.save(SAVED, "a.ckpt")
        assert not torch.serialization.get_crc32_options()
    return Path("a.ckpt").read_bytes()


def test_every_single_flipped_bit_is_refused_or_harmless(content):
    refused = 0
    for bit in range(len(content) * 8):
        try:
            assert plain(storage.load(io.BytesIO(flipped(content, bit)))) == plain(SAVED), bit
        except storage.DamagedCheckpointError:
            refused += 1
    assert refused > len(content) * 2


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_overwritten_stretch_is_refused_or_harmless(content, data):
    start, noise = data.draw(st.integers(0, len(content) - 1)), data.draw(st.binary(min_size=1, max_size=64))
    Path("b.ckpt").write_bytes(content[:start] + noise + content[start + len(noise) :])
    try:
        assert plain(storage.load("b.ckpt")) == plain(SAVED)
    except storage.DamagedCheckpointError as error:
        assert "b.ckpt" in str(error)


@pytest.mark.parametrize("lazy", [False, True])
def test_cut_off_file_is_refused(content, lazy):
    for length in [*range(0, len(content), 17), len(content) - 1]:
        Path("a.ckpt").write_bytes(content[:length])
        with pytest.raises(storage.DamagedCheckpointError, match=r"a\.ckpt"):
            storage.load("a.ckpt", lazy=lazy)


def test_lazy_load_verifies_all_but_the_large_tensors():
    score = torch.tensor(0.123)
    storage.save({**SAVED, "score": score}, "a.ckpt")
    content = Path("a.ckpt").read_bytes()
    Path("a.ckpt").write_bytes(flipped(content, 8 * content.index(bytes(SAVED["a"].untyped_storage()))))
    assert storage.load("a.ckpt", lazy=True)["score"] == score
    for part in (b"step", bytes(score.untyped_storage())):
        Path("a.ckpt").write_bytes(flipped(content, 8 * content.index(part)))
        with pytest.raises(storage.DamagedCheckpointError):
            storage.load("a.ckpt", lazy=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("weights_only", [None, False])
def test_files_that_are_no_checkpoint(weights_only):
    Path("page").write_text("<html>Not found</html>")
    Path("empty").touch()
    Path("pickle").write_bytes(pickle.dumps({"step": 1}))
    with zipfile.ZipFile("zip", "w") as archive:
        archive.writestr("folder/notes.txt", "hello")
    torch.save(torch.zeros(1), "tensor")
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.zeros(1)), "script")
    causes = {"page": "<html>", "empty": "is empty", "pickle": "", "zip": "", "tensor": "Tensor", "script": "Script"}
    for name, cause in causes.items():
        with pytest.raises(storage.DamagedCheckpointError, match=f"^{name} .*{cause}"):
            storage.load(name, weights_only=weights_only)


def test_files_without_checksums_still_load():
    torch.save(SAVED, "legacy.ckpt", _use_new_zipfile_serialization=False)
    with config.patch({"save.compute_crc32": False}):
        torch.save(SAVED, "unsummed.ckpt")
    torch.save(SAVED, "newer_pickle.ckpt", pickle_protocol=5)
    for name in ("legacy.ckpt", "unsummed.ckpt", "newer_pickle.ckpt"):
        assert plain(storage.load(name)) == plain(storage.load(name, lazy=True)) == plain(SAVED)
    content = Path("legacy.ckpt").read_bytes()
    for length in range(0, len(content), 7):
        with pytest.raises(storage.DamagedCheckpointError):
            storage.load(io.BytesIO(content[:length]))
