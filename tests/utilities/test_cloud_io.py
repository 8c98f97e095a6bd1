from pathlib import Path

import pytest

from truestep.utilities.cloud_io import get_filesystem, is_local, local_path


@pytest.mark.parametrize("path", ["a.ckpt", Path("/a/b"), "file:///a/b", "a::b.ckpt", "C://runs/a", "runs/s3://a"])
def test_local_paths(path):
    assert is_local(path)
    assert "file" in get_filesystem(path).protocol


@pytest.mark.parametrize("path", ["s3://bucket/a", "memory://a", "https://localhost/a", "simplecache::memory://a"])
def test_urls(path):
    assert not is_local(path)


def test_options_reach_the_filesystem():
    assert get_filesystem("a", auto_mkdir=True).auto_mkdir
    assert get_filesystem("memory://a").protocol == "memory"


def test_local_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    assert [local_path(p) for p in ("a", "~/a", "file:///a")] == [str(tmp_path / "a"), "/somewhere/a", "/a"]
