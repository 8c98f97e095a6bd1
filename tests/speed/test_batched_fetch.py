"""Batches of a stock TensorDataset come from one indexing operation, and nobody can tell."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from tests.kit import make_trainer
from tests.speed.kit import Net, assert_same_bits, every_step, fit, outcome, rows
from truestep import LightningModule
from truestep.callbacks import BasePredictionWriter


class Keeper(LightningModule):
    """Keeps each batch as the loader gave it, with a random number drawn after it."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.seen.append((batch, torch.rand(())))
        return torch.ones(1)

    def training_step(self, batch, batch_idx):
        return self.weight * 0

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def described(value):
    """All that a step could observe of a batch."""
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    flags = value.requires_grad, value.is_inference(), value.is_conj(), value.storage_offset()
    return type(value), value.dtype, value.shape, value.stride(), flags, repr(value.tolist())


def assert_as_torch_gives(make_loader, call="fit"):
    torch.manual_seed(0)
    loader = make_loader()
    with contextlib.nullcontext() if call == "fit" else torch.inference_mode():
        expected = [(batch, torch.rand(())) for _ in range(2 if call == "fit" else 1) for batch in loader]
    after = torch.get_rng_state()
    torch.manual_seed(0)
    getattr(make_trainer(max_epochs=2, limit_val_batches=int(call != "fit") * 1.0), call)(
        model := Keeper(), make_loader()
    )
    assert described(model.seen) == described(expected)
    assert torch.equal(torch.get_rng_state(), after)


@contextlib.contextmanager
def rows_fetched_alone():
    """Watches without patching the class, which would make it no longer the stock one."""
    calls = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code is TensorDataset.__getitem__.__code__:
            calls.extend([index] if isinstance(index := frame.f_locals["index"], int) else [])

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape)


STOCK = {
    "in order": lambda: DataLoader(rows(10), 4),
    "shuffled": lambda: DataLoader(rows(10), 4, shuffle=True),
    "dropping the last": lambda: DataLoader(rows(10), 4, shuffle=True, drop_last=True),
    "one row a batch": lambda: DataLoader(rows(3), 1, shuffle=True),
    "own generator": lambda: DataLoader(rows(10), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(rows(10), 4, sampler=WeightedRandomSampler(range(10), 9)),
    "batch sampler": lambda: DataLoader(rows(10), batch_sampler=BatchSampler(RandomSampler(range(10)), 3, False)),
    "split": lambda: DataLoader(random_split(rows(20), [11, 9])[0], 4, shuffle=True),
    "subset of a subset": lambda: DataLoader(Subset(Subset(rows(20), range(3, 19, 2)), [5, 0, 0, 7, 2]), 2, True),
}


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("make_loader", STOCK.values(), ids=STOCK)
def test_the_same_batches_and_random_stream(make_loader, call):
    assert_as_torch_gives(make_loader, call)


@pytest.mark.parametrize("call", ["fit", "predict"])
@pytest.mark.parametrize("name", ["shuffled", "split", "subset of a subset"])
def test_no_row_is_fetched_alone(name, call):
    with rows_fetched_alone() as calls:
        next(iter(STOCK[name]()))
        assert calls
        calls.clear()
        getattr(make_trainer(max_epochs=1, limit_val_batches=0), call)(Keeper(), STOCK[name]())
    assert not calls


class Marked(torch.Tensor):
    pass


TENSORS = {
    **{str(dtype): grid(6, 2).to(dtype) for dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.complex64)},
    **{str(dtype): grid(6).to(dtype) for dtype in (torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float64)},
    "transposed": grid(3, 6).T,
    "permuted": grid(6, 2, 3, 4).permute(0, 3, 1, 2),
    "channels last": grid(6, 3, 2, 2).to(memory_format=torch.channels_last),
    "channels last, one channel": grid(6, 2, 2, 1).permute(0, 3, 1, 2),
    "rows that are channels last": grid(6, 2, 2, 2, 3).permute(0, 1, 4, 2, 3),
    "channels last in 3d": grid(6, 3, 2, 2, 2).to(memory_format=torch.channels_last_3d),
    "sliced": grid(13, 6)[1::2, ::2],
    "expanded": grid(1, 3).expand(6, 3),
    "sliding windows": grid(8).unfold(0, 3, 1),
    "dimensions of one": grid(1, 6, 1).permute(1, 0, 2),
    "empty rows": grid(6, 0),
    "conjugate": (grid(6, 2) * 1j).conj(),
    "needing gradients": grid(6, 2).requires_grad_(),
    "parameter": torch.nn.Parameter(grid(6, 2)),
    "subclass": grid(6, 2).as_subclass(Marked),
}


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_odd_tensors(tensor, batch_size):
    assert_as_torch_gives(lambda: DataLoader(TensorDataset(tensor), batch_size, shuffle=True))


INDICES = {
    "negative": [-1, 0, -6, 2],
    "tensor": torch.tensor([4, 1, 1, 0]),
    "int32 tensor": torch.tensor([4, 1, 1, 0], dtype=torch.int32),
    "numpy": np.array([4, 1, 1, 0]),
    "numpy bytes": np.array([1, 0, 1, 1], dtype=np.uint8),
    "tuple": (3, 1, 2, 0),
    "bools": [True, False, True, True],
    "a bool among ints": [2, True, 3, 1],
    "pairs": [[0, 1], [2, 3], [4, 5], [1, 1]],
    "column": torch.tensor([[4], [1], [1], [0]]),
    "slices": [slice(0, 2), slice(1, 3), slice(2, 4), slice(3, 5)],
}


@pytest.mark.parametrize("indices", INDICES.values(), ids=INDICES)
@pytest.mark.parametrize("given_to", ["subset", "sampler", "batch sampler"])
def test_odd_indices(indices, given_to):
    loaders = {
        "subset": lambda: DataLoader(Subset(rows(6), indices), 2),
        "sampler": lambda: DataLoader(rows(6), 2, sampler=indices),
        "batch sampler": lambda: DataLoader(rows(6), batch_sampler=[indices[:2], indices[2:]]),
    }
    try:
        list(loaders[given_to]())
    except RuntimeError:  # Rows of unequal shapes, which must not pass as a batch either.
        with pytest.raises(RuntimeError, match="equal size"):
            make_trainer().predict(Keeper(), loaders[given_to]())
    else:
        assert_as_torch_gives(loaders[given_to])


@pytest.mark.parametrize("index", [6, -7, 1.5])
def test_a_bad_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        make_trainer().predict(Keeper(), DataLoader(rows(6), 2, sampler=[0, index]))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return tuple(tensor + torch.rand(()) for tensor in super().__getitem__(index))


class Reversed(Subset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def with_own_fetch():
    dataset = rows(6)
    dataset.__getitems__ = lambda indices: [dataset[0] for _ in indices]
    return dataset


OTHERS = {
    "subclass": lambda: DataLoader(Noisy(grid(6, 2)), 4, shuffle=True),
    "subset of a subclass": lambda: DataLoader(Subset(Noisy(grid(6, 2)), [4, 0, 1]), 2),
    "subclass of Subset": lambda: DataLoader(Reversed(rows(6), [4, 0, 1]), 2),
    "fetch set on the instance": lambda: DataLoader(with_own_fetch(), 4),
    "concatenated": lambda: DataLoader(ConcatDataset([rows(3), rows(4)]), 4),
    "custom collate": lambda: DataLoader(rows(6), 4, collate_fn=lambda items: tuple(default_collate(items[::-1]))),
    "unbatched": lambda: DataLoader(rows(3), None, shuffle=True),
    "unbatched, collated": lambda: DataLoader(TensorDataset(grid(3, 2), -grid(3, 2)), None, collate_fn=default_collate),
    "batches from the sampler": lambda: DataLoader(rows(6), None, sampler=[[0, 1], [5, 2]]),
    "workers": lambda: DataLoader(rows(6), 4, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("make_loader", OTHERS.values(), ids=OTHERS)
def test_anything_else_is_left_to_torch(make_loader):
    assert_as_torch_gives(make_loader)


def test_a_patched_class_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: (-self.tensors[0][index],))
    assert_as_torch_gives(STOCK["shuffled"])


def test_a_collate_function_registered_for_tensors_is_used(monkeypatch):
    registry = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(registry, torch.Tensor, lambda items, collate_fn_map: torch.cat(items))
    assert_as_torch_gives(STOCK["shuffled"])


def test_a_step_that_writes_to_its_batch_leaves_the_dataset_alone():
    class Writes(Keeper):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0].zero_()

    make_trainer(max_epochs=1, limit_val_batches=0).fit(Writes(), DataLoader(dataset := rows(), 4))
    assert_same_bits(dataset.tensors, rows().tensors)


def test_data_replaced_in_the_middle_of_a_pass_is_seen():
    subset = Subset(TensorDataset(grid(6)), [0, 1, 2, 3, 4, 5])

    class Replaces(Keeper):
        def on_predict_batch_end(self, outputs, batch, batch_idx):
            if batch_idx:
                subset.indices = [5, 4, 3, 2, 1, 0]
            else:
                subset.dataset.tensors = (10 * grid(6),)

    make_trainer().predict(model := Replaces(), DataLoader(subset, 2))
    assert [batch[0].tolist() for batch, _ in model.seen] == [[0, 1], [20, 30], [10, 0]]


def test_a_prediction_writer_gets_the_samplers_indices():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices

    make_trainer(writer := Writer("epoch")).predict(Net(), DataLoader(Subset(rows(), [9, 7, 5]), 2))
    assert writer.indices == [[[0, 1], [2]]]


@pytest.mark.parametrize("step", [4, 6, 9])
def test_a_resume_gives_the_bits_of_fetching_row_by_row(step):
    class RowByRow(TensorDataset):
        pass

    whole = fit(Net(), every_step())
    slow = fit(Net(), data=DataLoader(RowByRow(*rows().tensors), 4, shuffle=True))
    assert_same_bits(outcome(whole), outcome(slow))
    assert_same_bits(outcome(fit(Net(), every_step(), ckpt_path=f"step={step}.ckpt"))[0], outcome(slow)[0])
