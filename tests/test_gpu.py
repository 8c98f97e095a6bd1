"""One CUDA or MPS device. Each test is skipped where its device is absent."""

import math

import pytest
import torch

from tests.kit import Tally, halving, make_trainer, numbers, ones
from truestep import LightningModule, seed_everything
from truestep.callbacks import EarlyStopping, ModelCheckpoint

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
on_each = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)


def trainer_on(device, *callbacks, **options):
    return make_trainer(*callbacks, accelerator=device, devices=1, **options)


@on_each
def test_fit_ranks_stops_and_gives_the_device_back(device):
    class Placed(Tally):
        def validation_step(self, batch, batch_idx):
            assert batch.device.type == self.w.device.type == self.device.type == device
            self.log("score", (self.w - 2).abs())

    model, saver = Placed(), ModelCheckpoint(monitor="score")
    trainer = trainer_on(device, saver, EarlyStopping("score", patience=2), max_epochs=9)
    trainer.fit(model, ones(1), ones(2))
    assert (model.w.item(), model.w.device.type) == (4, "cpu")
    (prediction,) = trainer.predict(model, ones(1), ckpt_path="best")
    assert (prediction.item(), prediction.device.type) == (2, "cpu")


@on_each
def test_reductions_of_values_on_the_device_are_exact(device):
    class Logs(Tally):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean().half(), batch_size=torch.tensor(len(batch), device=self.device))
            self.log("count", torch.tensor(2**24 + 1, device=self.device), reduce_fx="sum")

    assert trainer_on(device).validate(Logs(), numbers([1, 1, 1, 9], 3)) == [{"mean": 3, "count": 2**25 + 2}]


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        return self.body(batch[:, None]).float().square().mean()

    def validation_step(self, batch, batch_idx):
        torch.rand(3, device=self.device)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


@on_each
def test_the_sanity_check_leaves_the_devices_random_state_alone(device):
    def weights(sanity):
        seed_everything(0, verbose=False)
        trainer_on(device, max_epochs=2, num_sanity_val_steps=sanity).fit(model := Net(), ones(3, 4), ones(2))
        return model.state_dict()

    torch.testing.assert_close(weights(2), weights(0), rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_the_bits_of_a_plain_loop(precision):
    seed_everything(0, verbose=False)
    trainer_on("cuda", max_epochs=1, precision=precision).fit(model := Net(), ones(6, 4))
    seed_everything(0, verbose=False)
    plain, scaler = Net().cuda(), torch.amp.GradScaler(enabled=precision == "16-mixed")
    optimizer, dtype = plain.configure_optimizers(), torch.float16 if precision == "16-mixed" else torch.bfloat16
    for batch in ones(6, 4):
        with torch.autocast("cuda", dtype, enabled=precision != "32-true"):
            loss = plain.training_step(batch.cuda(), 0)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.state_dict(), plain.cpu().state_dict(), rtol=0, atol=0)


@needs_cuda
def test_an_overflow_takes_no_point_of_the_schedule():
    model = Tally(schedule=halving(interval="step"))
    trainer_on("cuda", max_epochs=1, precision="16-mixed").fit(model, numbers([math.inf, 1, 1]))
    assert model.w.item() == 1.5


@needs_cuda
def test_logging_does_not_wait_for_the_device():
    class Logs(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.log("loss", loss, on_epoch=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return loss

    trainer = trainer_on("cuda", max_epochs=1)
    trainer.fit(Logs(), ones(3, 4))
    assert trainer.callback_metrics["loss_epoch"] > 0
