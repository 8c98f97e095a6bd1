"""What the speed modes do on a CUDA device."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import make_trainer
from tests.speed.kit import Net, assert_same_bits, every_step, fit, loader, outcome
from truestep import Callback

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    counters.clear()
    yield
    torch.cuda.set_sync_debug_mode("default")


class NoWaiting(Callback):
    """Makes a synchronisation an error, from after the warm-up until the step that writes a row."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 8 <= batch_idx < 18 else "default")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("mode", [{}, {"speed": "max"}, {"speed": "max", "compile": True}], ids=str)
def test_no_synchronisation_between_log_rows(mode, precision):
    options = {"max_epochs": 1, "log_every_n_steps": 10, "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    trainer = fit(Net(), NoWaiting(), data=loader(80), precision=precision, **options, **mode, **CUDA)
    assert [step for step, _ in trainer.logger.of("loss_step")] == [9]


def test_the_guard_of_that_test_sees_a_synchronisation():
    class Waits(Net):
        def loss(self, batch):
            return super().loss(batch) + batch[1].sum().item()

    with pytest.raises(RuntimeError, match="synchroniz"):
        fit(Waits(), NoWaiting(), data=loader(80), log_every_n_steps=50, **CUDA)


def test_batches_copied_ahead_arrive_whole_while_the_device_is_busy():
    class Sums(Net):
        def training_step(self, batch, batch_idx):
            torch.cuda._sleep(5_000_000)  # The host runs ahead, and would reuse the batch's memory too early.
            self.sums.append(batch[0].sum())
            return self.body[0].bias.sum()

    model, values = Sums(), torch.arange(32)[:, None].expand(32, 1 << 18).contiguous()
    model.sums = []
    make_trainer(max_epochs=1, limit_val_batches=0, speed="max", **CUDA).fit(model, DataLoader(TensorDataset(values)))
    assert torch.stack(model.sums).tolist() == values.sum(1).tolist()


def test_batches_are_pinned_and_copied_on_another_stream_than_the_steps():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fit(Net(), speed="max", **CUDA)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    copies = {event.device_resource_id for event in events if "HtoD (Pinned" in event.name}
    kernels = {event.device_resource_id for event in events if "tanh" in event.name}
    assert kernels and copies - kernels


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.05), ("16-mixed", 0.02)])
def test_cuda_graphs_give_the_eager_result(accumulate, precision, tolerance):
    options = {"accumulate_grad_batches": accumulate, "precision": precision, **CUDA}
    expected = outcome(fit(Net(torch.optim.SGD, dropout=0), **options))
    found = outcome(fit(Net(torch.optim.SGD, dropout=0), speed="max", compile=True, **options))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_step_that_reads_its_counters_is_not_recorded_anew_each_time():
    class Counts(Net):
        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx)
            return super().training_step(batch, batch_idx) / (self.global_step + 1)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fit(Counts(), data=loader(80), limit_val_batches=0, compile=True, **CUDA)
    assert sum(event.name.startswith("cudaGraphInstantiate") for event in profile.events()) <= 6


def test_predictions_outlive_the_next_replay():
    expected = make_trainer(**CUDA).predict(Net(), loader())
    torch.testing.assert_close(make_trainer(compile=True, **CUDA).predict(Net(), loader()), expected)


@pytest.mark.parametrize("compile", [False, True])
def test_a_resume_is_exact(compile):
    options = {"speed": "max", "compile": compile, "accumulate_grad_batches": 2, **CUDA}
    weights, _ = outcome(fit(Net(), every_step(), **options))
    assert_same_bits(outcome(fit(Net(), every_step(), ckpt_path="step=4.ckpt", **options))[0], weights)
