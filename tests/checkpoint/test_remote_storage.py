"""URLs: memory://, and http and S3 servers that these tests start on loopback."""

import functools
import gc
import http.server
import logging
import os
import threading
import uuid

import fsspec
import pytest
import torch

from truestep.checkpoint import atomic, storage
from truestep.utilities.cloud_io import get_filesystem


@pytest.fixture(scope="module")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    options = {"endpoint_url": s3_endpoint, "key": "dummy", "secret": "dummy"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    url = f"s3://{uuid.uuid4().hex}"
    get_filesystem(url).mkdir(url)
    return url


@pytest.fixture(params=["memory", "s3"])
def folder(request):
    return f"{request.getfixturevalue('bucket') if request.param == 's3' else f'memory://{uuid.uuid4().hex}'}/run[0]"


@pytest.fixture
def served(tmp_path):
    os.environ["no_proxy"] = "127.0.0.1"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def names(folder):
    return sorted(path.rpartition("/")[2] for path in get_filesystem(folder).ls(folder, detail=False))


def test_every_operation(folder):
    storage.save({"x": torch.zeros(3)}, f"{folder}/a.ckpt")
    storage.save({"x": torch.ones(3)}, f"{folder}/a.ckpt")
    storage.copy(f"{folder}/a.ckpt", f"{folder}/b.ckpt")
    storage.link(f"{folder}/a.ckpt", f"{folder}/c.ckpt")
    storage.copy(f"{folder}/a.ckpt", "local.ckpt")
    storage.remove(f"{folder}/a.ckpt")
    storage.remove(f"{folder}/a.ckpt")
    assert names(folder) == ["b.ckpt", "c.ckpt"]
    assert (storage.exists(f"{folder}/a.ckpt"), storage.exists(f"{folder}/b.ckpt")) == (False, True)
    for path in (f"{folder}/b.ckpt", f"{folder}/c.ckpt", "local.ckpt"):
        assert storage.load(path)["x"].tolist() == storage.load(path, lazy=True)["x"].tolist() == [1, 1, 1]
    with pytest.raises(FileNotFoundError, match=r"a\.ckpt"):
        storage.load(f"{folder}/a.ckpt")


@pytest.mark.parametrize("size", [100, 17 << 20], ids=["one part", "several parts"])
def test_failed_upload_keeps_the_good_object(folder, size):
    storage.save({"step": 1}, f"{folder}/a.ckpt")
    with pytest.raises(KeyboardInterrupt), atomic.replacing(f"{folder}/a.ckpt") as sink:
        sink.write(bytes(size))
        raise KeyboardInterrupt
    with pytest.raises(TypeError, match=r"a\.ckpt"):
        storage.save({"step": (x for x in ())}, f"{folder}/a.ckpt")
    del sink
    gc.collect()
    assert storage.load(f"{folder}/a.ckpt") == {"step": 1}
    assert names(folder) == ["a.ckpt"]
    if folder.startswith("s3"):
        assert get_filesystem(folder).list_multipart_uploads(folder.split("/")[2]) == []


def test_s3_takes_several_parts_and_storage_options(bucket):
    weight = torch.arange(4_500_000, dtype=torch.float32)
    storage.save({"x": weight}, f"{bucket}/a.ckpt", {"s3_additional_kwargs": {"StorageClass": "STANDARD_IA"}})
    assert torch.equal(storage.load(f"{bucket}/a.ckpt")["x"], weight)
    assert get_filesystem(bucket).info(f"{bucket}/a.ckpt")["StorageClass"] == "STANDARD_IA"
    with pytest.raises(FileNotFoundError, match=r"-missing/a\.ckpt"):
        storage.save({}, f"{bucket}-missing/a.ckpt")


def test_s3_sees_what_another_process_wrote(bucket):
    storage.save({"step": 1}, f"{bucket}/a.ckpt")
    assert names(bucket) == ["a.ckpt"]
    for name in ("a", "b"):
        storage.save({"step": 2, "longer": "x" * 999}, f"{bucket}/{name}.ckpt", {"skip_instance_cache": True})
    assert storage.exists(f"{bucket}/b.ckpt")
    assert names(bucket) == ["a.ckpt", "b.ckpt"]
    storage.save({"step": 3, "longer": "x" * 9999}, f"{bucket}/a.ckpt", {"skip_instance_cache": True})
    storage.copy(f"{bucket}/a.ckpt", "local.ckpt")
    assert storage.load(f"{bucket}/a.ckpt")["step"] == storage.load("local.ckpt")["step"] == 3


def test_http(served, tmp_path):
    storage.save({"x": torch.ones(3)}, "a.ckpt")
    assert storage.load(f"{served}/a.ckpt?download=1")["x"].tolist() == [1, 1, 1]
    assert (storage.exists(f"{served}/a.ckpt"), storage.exists(f"{served}/b.ckpt")) == (True, False)
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "a.ckpt").read_bytes()[:-50])
    torch.save({"x": torch.nn.Identity()}, "foreign.ckpt")
    errors = {
        "cut": storage.DamagedCheckpointError,
        "foreign": storage.UntrustedCheckpointError,
        "no": FileNotFoundError,
    }
    for name, error in errors.items():
        with pytest.raises(error, match=f"{served}/{name}.ckpt"):
            storage.load(f"{served}/{name}.ckpt")
    with pytest.raises(OSError, match="read but not written"):
        storage.save({}, f"{served}/a.ckpt")
