"""Compiled steps: the same results, and the number of graphs that they take."""

import copy
import pickle
import shutil

import pytest
import torch
from torch._dynamo.utils import counters
from torchmetrics import MeanSquaredError

from tests.distributed.ranks import agreed, bits, on_ranks
from tests.kit import make_trainer
from tests.speed.kit import Net, assert_same_bits, every_step, fit, loader, outcome
from truestep.runtime.compiling import inductor_with_graphs, takes_a_counter
from truestep.utilities.exceptions import InvalidArgument


class Counting:
    """A backend that runs each graph as it is."""

    def __init__(self):
        torch.compiler.reset()
        counters.clear()
        self.graphs = self.calls = 0

    def __call__(self, graph, example_inputs):
        self.graphs += 1

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return run

    @property
    def breaks(self):
        return list(counters["graph_break"])


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch.compiler.reset()


def compare(make, **options):
    """Requires the eager run's weights and rows, and gives the backend that counted."""
    expected, backend = outcome(fit(make(), **options)), Counting()
    assert_same_bits(outcome(fit(make(), compile={"backend": backend}, **options)), expected)
    return backend


def stepping(step):
    """A Net whose training step gives `step(self, loss, batch_idx)`."""

    class Stepping(Net):
        def training_step(self, batch, batch_idx):
            return step(self, self.loss(batch), batch_idx)

    return Stepping


def logs_a_dict(self, loss, batch_idx):
    self.log_dict({"a": loss, "b": 2 * loss, "c": 1.5}, on_step=True, on_epoch=True, prog_bar=True, batch_size=4)
    return {"loss": loss, "other": loss.detach()}


def logs_counters(self, loss, batch_idx):
    self.log_dict({"index": batch_idx, "steps": self.global_step, "epochs": self.current_epoch})
    return loss


def logs_floats_of_counters(self, loss, batch_idx):
    self.log("steps", float(self.global_step))
    return loss


def logs_then_changes_the_value(self, loss, batch_idx):
    self.log("before", loss)
    loss += 1
    self.log("after", loss)
    return loss


STEPS = {
    "log": Net,
    "log_dict": stepping(logs_a_dict),
    "batch_idx": stepping(lambda self, loss, batch_idx: loss * (batch_idx + 1)),
    "global_step": stepping(lambda self, loss, batch_idx: loss / (self.global_step + 1)),
    "trainer.global_step": stepping(lambda self, loss, batch_idx: loss / (self.trainer.global_step + 1)),
    "warm-up": stepping(lambda self, loss, batch_idx: loss * min(1.0, self.global_step / 8)),
    "current_epoch": stepping(lambda self, loss, batch_idx: loss * (self.current_epoch + 1)),
    "logged counters": stepping(logs_counters),
    "logged floats of counters": stepping(logs_floats_of_counters),
    "a value changed after logging": stepping(logs_then_changes_the_value),
    "device": stepping(lambda self, loss, batch_idx: loss + torch.ones((), device=self.device, dtype=self.dtype)),
}


@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
def test_no_break_and_no_graph_for_each_step(make):
    backend = compare(make, limit_val_batches=0)
    assert not backend.breaks
    assert backend.calls == 18
    assert backend.graphs == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 4}, {"precision": "bf16-mixed"}, {"num_sanity_val_steps": 2}, {"speed": "max"}],
    ids=str,
)
def test_one_graph_for_training_and_one_for_validation(options):
    backend = compare(Net, **options)
    assert (backend.graphs, backend.breaks) == (2, [])
    assert backend.calls == 18 + 9 + options.get("num_sanity_val_steps", 0)


def test_the_whole_step_passes_as_a_full_graph():
    backend = Counting()
    fit(STEPS["logged counters"](), compile={"backend": backend, "fullgraph": True})
    assert backend.graphs == 2


def test_a_step_may_name_its_index_as_it_likes():
    class Renamed(Net):
        def training_step(self, batch, i):
            return self.loss(batch) * (i + 1)

    assert compare(Renamed, limit_val_batches=0).graphs <= 2


def test_a_branch_on_a_counter_takes_a_graph_for_each_side():
    make = stepping(lambda self, loss, batch_idx: 2 * loss if self.global_step % 4 == 0 else loss)
    backend = compare(make, limit_val_batches=0)
    assert (backend.graphs, backend.breaks) == (2, [])


@pytest.mark.parametrize("through", ["trainer", "module"])
def test_a_logged_float_that_changes_takes_one_more_graph(through):
    def step(self, loss, batch_idx):
        optimizer = self.optimizers() if through == "module" else self.trainer.optimizers[0]
        self.log("rate", optimizer.param_groups[0]["lr"])
        return loss

    class Decaying(stepping(step)):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    assert compare(Decaying, limit_val_batches=0).graphs <= 2


def test_logs_on_both_sides_of_the_users_own_break():
    def step(self, loss, batch_idx):
        self.log("first", loss, on_epoch=True)
        torch._dynamo.graph_break()
        self.log("second", 2 * loss, on_epoch=True)
        return loss

    assert compare(stepping(step), limit_val_batches=0).graphs <= 3


def test_a_torchmetrics_object():
    class Measured(Net):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            self.error.update(self(batch[0]), batch[1])
            self.log("error", self.error)

    assert compare(Measured).graphs <= 6


@pytest.mark.parametrize(("name", "takes"), [("log", False), ("global_step", True), ("logged counters", False)])
def test_only_a_graph_that_computes_with_a_counter_is_kept_from_cuda_graphs(name, takes):
    def backend(graph, inputs):
        found.append(takes_a_counter(graph))
        return graph

    found = []
    fit(STEPS[name](), data=loader(22), limit_val_batches=0, compile={"backend": backend})
    assert found == [takes, takes]  # The short last batch makes a second graph, whose sizes are inputs.


def test_manual_optimization():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), self.loss(batch)
            self.log("loss", loss)
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5)
            optimizer.step()
            self.lr_schedulers().step()
            self.log("steps", self.global_step)
            with self.toggled_optimizer(optimizer):
                self.log("rate", optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    backend = compare(Manual, limit_val_batches=0)
    assert backend.graphs <= 4 and backend.calls >= 18


def test_a_wrong_log_call_keeps_its_message():
    make = stepping(lambda self, loss, batch_idx: self.log("pair", loss.expand(2)) or loss)
    with pytest.raises(InvalidArgument, match="one element"):
        fit(make(), compile={"backend": Counting()})


def test_validate_and_predict():
    trainer, plain, model = make_trainer(compile={"backend": (backend := Counting())}), make_trainer(), Net()
    for _ in range(2):
        assert trainer.validate(model, loader()) == plain.validate(model, loader())
        assert_same_bits(trainer.predict(model, loader()), plain.predict(model, loader()))
    assert (backend.graphs, backend.calls, backend.breaks) == (2, 24, [])


def test_checkpoints_have_plain_keys_and_resume_exactly():
    options = {"compile": {"backend": Counting()}}
    weights, _ = outcome(fit(Net(), every_step(), **options))
    assert list(torch.load("step=4.ckpt")["state_dict"]) == list(Net().state_dict())
    assert_same_bits(outcome(fit(Net(), every_step(), ckpt_path="step=4.ckpt", **options))[0], weights)


def test_the_module_and_trainer_still_pickle_and_copy():
    trainer = fit(model := Net(), logger=False, compile={"backend": "eager"})
    assert pickle.loads(pickle.dumps(trainer)).global_step == 18
    assert_same_bits(copy.deepcopy(model).state_dict(), model.state_dict())


@pytest.mark.parametrize("also", [False, True], ids=["alone", "with the Trainer's"])
@pytest.mark.parametrize("way", ["whole", "part", "in place"])
def test_a_module_that_the_user_compiled(way, also):
    weights, rows = outcome(fit(Net()))
    model, backend = Net(), Counting()
    if way == "whole":
        model = torch.compile(model, backend=backend)
    elif way == "part":
        model.body = torch.compile(model.body, backend=backend)
    else:
        model.compile(backend=backend)
    trainer = fit(model, every_step(), compile=also and {"backend": backend})
    assert_same_bits((dict(torch.load("step=18.ckpt")["state_dict"]), trainer.logger.rows), (weights, rows))
    assert (backend.graphs, backend.calls, backend.breaks) == (2, 27, [])


@on_ranks(2)
def test_two_ranks():
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, "limit_val_batches": 0}
    fit(eager := STEPS["global_step"](), **options)
    fit(model := STEPS["global_step"](), compile={"backend": (backend := Counting())}, **options)
    assert agreed(bits(model)) == bits(eager)
    assert (backend.graphs, backend.calls, backend.breaks) == (1, 9, [])


@pytest.mark.parametrize("given", ["yes", 1.5, {"bakend": "eager"}, ["eager"]], ids=str)
def test_bad_options_are_refused_at_once(given):
    with pytest.raises(InvalidArgument, match="compile"):
        make_trainer(compile=given)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("compile", [True, {"backend": inductor_with_graphs}], ids=["the CPU's default", "CUDA's"])
def test_inductor(compile):
    make, options = STEPS["logged counters"], {"limit_val_batches": 0, "accumulate_grad_batches": 2}
    expected = outcome(fit(make(dropout=0), **options))
    counters.clear()
    found = outcome(fit(make(dropout=0), compile=compile, **options))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (counters["stats"]["unique_graphs"], list(counters["graph_break"])) == (1, [])
