import functools
import importlib
from collections import namedtuple
from dataclasses import dataclass
from unittest.mock import Mock

import lightning.pytorch as lightning
import pytest
import torch
from torch.utils.data import DataLoader

import truestep
from truestep import utilities
from truestep.demos.boring_classes import BoringModel, RandomDataset, RandomIterableDataset
from truestep.utilities import apply_func, data, memory
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException
from truestep.utilities.model_helpers import is_overridden


@pytest.mark.parametrize("name", lightning.utilities.__all__)
def test_exports_what_lightning_does(name):
    assert callable(getattr(utilities, name))


def test_types_can_annotate_and_build():
    types = importlib.import_module("truestep.utilities.types")
    optimizer = torch.optim.SGD(BoringModel().parameters())
    assert types.OptimizerLRSchedulerConfig(optimizer=optimizer, monitor="x") == {
        "optimizer": optimizer,
        "monitor": "x",
    }
    assert torch.Tensor in (types.STEP_OUTPUT | int).__args__
    assert types.LRSchedulerConfig(scheduler=None).interval == "epoch"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("order", [1, 2.5, "inf"])
def test_grad_norm_equals_lightnings(order, dtype):
    model = BoringModel().to(dtype)
    assert utilities.grad_norm(model, order) == {}
    model.step(torch.randn(3, 32, dtype=dtype)).backward()
    ours, theirs = (library.grad_norm(model, order, ".") for library in (utilities, lightning.utilities))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("order", [0, -1, "nan"])
def test_grad_norm_refuses_what_is_no_norm(order):
    with pytest.raises(InvalidArgument, match="positive"):
        utilities.grad_norm(BoringModel(), order)


def test_tied_weights_are_found_and_tied_again():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model.own = model[0].weight
    shared = utilities.find_shared_parameters(model)
    assert shared == lightning.utilities.find_shared_parameters(model) == [["own", "0.weight", "2.weight"]]
    model.to_empty(device="meta")
    assert not utilities.find_shared_parameters(model)
    assert utilities.find_shared_parameters(utilities.set_shared_parameters(model, shared)) == shared


def test_collections_keep_their_types():
    @dataclass
    class Batch:
        x: object

    pair = namedtuple("Pair", "a b")
    changed = apply_func.apply_to_collection(Batch([pair(1, True), "s"]), int, pow, 2, wrong_dtype=bool)
    assert changed == Batch([pair(1, True), "s"])
    assert apply_func.apply_to_collection({"a": (3, 2.0)}, int, pow, exp=2) == {"a": (9, 2.0)}
    tensors = apply_func.convert_to_tensors({"n": 2**40, "s": "text"}, "cpu")
    assert torch.is_tensor(tensors["n"])
    assert apply_func.convert_tensors_to_scalars(tensors) == {"n": 2**40, "s": "text"}
    with pytest.raises(InvalidArgument, match=r"shape \(2,\)"):
        apply_func.convert_tensors_to_scalars([torch.ones(2)])
    assert not memory.recursive_detach({"a": [torch.ones(1, requires_grad=True)]}, to_cpu=True)["a"][0].requires_grad


def test_a_real_allocation_failure_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.is_oom_error(failure.value)
    assert memory.is_oom_error(torch.OutOfMemoryError("CUDA"))
    assert not memory.is_oom_error(RuntimeError("shapes differ"))
    assert not memory.is_oom_error(ValueError("out of memory"))
    memory.garbage_collection_cuda()


def test_batches_and_loaders():
    assert data.extract_batch_size({"text": ["a"], "x": torch.ones(3, 2)}) == 3
    with pytest.warns(UserWarning, match="ambiguous"):
        assert data.extract_batch_size([torch.ones(3), torch.ones(4)]) == 3
    with pytest.raises(MisconfigurationException, match="no tensor"):
        data.extract_batch_size(["a"])
    sized, stream = DataLoader(RandomDataset(1, 5)), DataLoader(RandomIterableDataset(1, 5))
    strategy = truestep.Trainer(logger=False).strategy
    assert [data.sized_len(sized), data.sized_len(stream)] == [5, None]
    assert [data.has_iterable_dataset(sized), data.has_iterable_dataset(stream)] == [False, True]
    assert [data.has_len_all_ranks(sized, strategy), data.has_len_all_ranks(stream, strategy)] == [True, False]
    assert utilities.is_shared_filesystem(strategy)
    for processes in (1, 2, 999):
        assert utilities.suggested_max_num_workers(processes) == lightning.utilities.suggested_max_num_workers(
            processes
        )


def test_is_overridden():
    model = BoringModel()
    assert is_overridden("training_step", model)
    assert not is_overridden("training_step", model, parent=BoringModel)
    assert not any(is_overridden(name, model) for name in ("setup", "absent"))
    model.setup = functools.partial(model.setup, stage="fit")
    model.val_dataloader, model.teardown = None, Mock()
    assert [is_overridden(name, model) for name in ("setup", "val_dataloader", "teardown")] == [False, False, True]
    assert not is_overridden("setup", truestep.Callback())
    with pytest.raises(InvalidArgument, match="parent"):
        is_overridden("forward", torch.nn.Linear(1, 1))


def test_converted_numbers_keep_their_kind():
    theirs = importlib.import_module("lightning.fabric.utilities.apply_func")
    kinds = [[value.dtype for value in each.convert_to_tensors([1, True], "cpu")] for each in (apply_func, theirs)]
    assert kinds == [[torch.int64, torch.bool], [torch.int32, torch.uint8]]
