import pytest
import torch
from torch import nn

from truestep.checkpoint.weights import load_weights, plain_keys


def network(compiled):
    inner = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    whole = nn.Sequential(torch.compile(inner, backend="eager") if compiled == "part" else inner)
    return torch.compile(whole, backend="eager") if compiled == "whole" else whole


@pytest.mark.parametrize("saved", [None, "part", "whole"])
@pytest.mark.parametrize("loaded", [None, "part", "whole"])
def test_compiled_and_plain_weights_are_interchangeable(saved, loaded):
    source, target = network(saved), network(loaded)
    load_weights(target, source.state_dict(), True, "a.ckpt")
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    plain, expected = plain_keys(source.state_dict()), network(None).state_dict()
    assert (list(plain), plain._metadata) == (list(expected), expected._metadata)


def test_another_models_weights_are_refused_by_file_and_key():
    with pytest.raises(RuntimeError, match=r"(?s)a\.ckpt.*Missing.*0\.0\.weight.*Unexpected.*bias"):
        load_weights(network(None), nn.Linear(2, 2).state_dict(), True, "a.ckpt")
    with pytest.raises(RuntimeError, match=r"(?s)a\.ckpt.*size mismatch for weight"):
        load_weights(nn.Linear(3, 2), nn.Linear(2, 2).state_dict(), False, "a.ckpt")


def test_without_strict_missing_keys_warn():
    with pytest.warns(UserWarning, match=r"a\.ckpt: \['bias'\]"):
        load_weights(nn.Linear(2, 2), nn.Linear(2, 2, bias=False).state_dict(), False, "a.ckpt")
