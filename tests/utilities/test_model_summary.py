import logging
import warnings

import lightning.pytorch as lightning
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.utilities import model_summary as oracle
from torch import nn
from torch.utils.data import DataLoader

import truestep
from truestep.callbacks.model_summary import ModelSummary as SummaryCallback
from truestep.callbacks.rich_model_summary import RichModelSummary
from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.model_summary import get_human_readable_count, summarize

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_steps": 2}


def mixed(lib, example="tensor"):
    """Nested, shared, frozen, unused, scripted and twice-called layers, and a parameter outside them all."""

    class Mixed(lib.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(32, 500), nn.BatchNorm1d(500), nn.Sequential(nn.Linear(500, 4)))
            self.same = self.net
            self.rnn = nn.LSTM(4, 3)
            self.unused = nn.Linear(2, 2).requires_grad_(False).eval()
            self.pair = nn.Bilinear(4, 4, 1)
            self.listed = nn.ModuleList([nn.Identity()])
            with warnings.catch_warnings(action="ignore"):
                self.scripted = torch.jit.script(nn.Linear(4, 2))
            self.loose = nn.Parameter(torch.zeros(7))
            x = torch.zeros(10, 32)
            self.example_input_array = {"tensor": x, "list": [x], "tuple": (x,), "dict": {"x": x}, None: None}[example]

        def forward(self, x):
            y = self.net(x)
            self.pair(y, input2=y), self.pair(y[:2], y[:2]), self.scripted(y), self.listed[0]([y, {"y": y}])
            return self.rnn(y)

    return Mixed()


def noisy(lib):
    class Noisy(lib.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.dropout = nn.LazyLinear(3), nn.Dropout()
            self.example_input_array = torch.ones(1, 2)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + torch.rand_like(batch)

        def forward(self, x):
            return self.dropout(self.layer(x + torch.rand_like(x)))

        def training_step(self, batch):
            return self(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Noisy()


@pytest.mark.parametrize("depth", [-1, 0, 1, 2])
@pytest.mark.parametrize("example", ["tensor", "list", "tuple", "dict", None])
def test_the_table_is_lightnings(example, depth):
    ours, theirs = summarize(mixed(truestep, example), depth), oracle.summarize(mixed(lightning, example), depth)
    assert str(ours) == str(theirs)
    for name in ("in_sizes", "out_sizes", "param_nums", "training_modes", "flop_counts", "total_layer_params"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.model_size == pytest.approx(theirs.model_size)


@settings(derandomize=True)
@given(st.integers(0, 17).flatmap(lambda power: st.integers(10**power - 1, 10**power + 1) | st.integers(0, 10**power)))
def test_counts_read_as_lightnings(number):
    if number < 10**14:  # beyond that, Lightning's floats round 999.99... up
        assert get_human_readable_count(number) == oracle.get_human_readable_count(number)
    assert get_human_readable_count(number)[-1] == " KMBTT"[(len(str(number)) - 1) // 3]


@pytest.mark.parametrize("fails", [False, True])
def test_modes_buffers_and_hooks_are_left_as_they_were(fails):
    model = mixed(truestep)
    modes = [layer.training for layer in model.modules()]
    if fails:
        model.example_input_array = torch.zeros(10, 5)
        with pytest.raises(RuntimeError, match="shapes"):
            summarize(model, -1)
    else:
        summarize(model, -1)
    assert [layer.training for layer in model.modules()] == modes
    assert model.net[1].num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in model.modules())


def test_lazy_layers_are_counted_once_an_example_has_sized_them():
    model = noisy(truestep)
    example, model.example_input_array = model.example_input_array, None
    with pytest.warns(UserWarning, match="lazy layers"):
        assert summarize(model).total_parameters == 0
    model.example_input_array = example
    assert summarize(model).total_parameters == 9


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float), ("64-true", torch.double), ("bf16-mixed", torch.float), ("bf16-true", torch.bfloat16)],
)
def test_fit_ends_on_lightnings_weights_and_figures(precision, dtype):
    results = []
    for lib in (truestep, lightning):
        shown = []

        class Kept(lib.callbacks.ModelSummary):
            summarize = staticmethod(lambda *args, shown=shown, **kwargs: shown.append((args, kwargs)))

        torch.manual_seed(0)
        model = noisy(lib)
        model.example_input_array = model.example_input_array.to(dtype)
        lib.Trainer(precision=precision, callbacks=[Kept(note=1)], **QUIET).fit(model, DataLoader(torch.ones(2, 2)))
        (columns, *totals, size, modes), extra = shown[0]
        results.append((model.layer.weight.tolist(), columns, totals, round(size, 9), modes, extra))
    assert results[0] == results[1]


def test_the_example_is_cast_like_a_batch():
    model = noisy(truestep)
    truestep.Trainer(precision="64-true", **QUIET).fit(model, DataLoader(torch.ones(2, 2)))
    assert model.layer.weight.shape == (3, 2)
    with pytest.raises(RuntimeError, match="dtype"):
        lightning.Trainer(precision="64-true", **QUIET).fit(noisy(lightning), DataLoader(torch.ones(2, 2)))


@pytest.mark.parametrize(("depth", "shown"), [(0, False), (1, True)])
def test_the_callback_logs_the_table(caplog, depth, shown):
    logger = logging.getLogger("truestep")
    logger.addHandler(caplog.handler)
    try:
        truestep.Trainer(callbacks=[SummaryCallback(depth)], **QUIET).fit(noisy(truestep), DataLoader(torch.ones(2, 2)))
    finally:
        logger.removeHandler(caplog.handler)
    assert ("0 | layer   | Linear  | 9" in caplog.text) == shown


def test_the_rich_table_holds_lightnings_cells(capsys, monkeypatch):
    import rich

    tables = []
    for lib, kind in ((truestep, RichModelSummary), (lightning, lightning.callbacks.RichModelSummary)):
        monkeypatch.setattr(rich, "_console", rich.console.Console(width=200))
        lib.Trainer(callbacks=[kind()], **QUIET).fit(noisy(lib), DataLoader(torch.ones(2, 2)))
        tables.append([line.split() for line in capsys.readouterr().out.splitlines()])
    assert tables[0] == tables[1]
    assert ["Total", "params:", "9"] in tables[0]


@pytest.mark.parametrize("depth", [-2, 1.5, "full", None])
def test_a_wrong_depth_is_refused_at_once(depth):
    with pytest.raises(InvalidArgument, match=f"-1 for all, got {depth!r}"):
        SummaryCallback(depth)
