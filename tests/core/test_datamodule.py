import pytest
import torch

from tests.kit import Tally, make_trainer, numbers
from truestep import LightningDataModule


class Data(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(f"setup {stage.value}")

    def teardown(self, stage):
        self.calls.append(f"teardown {stage.value}")

    def train_dataloader(self):
        return numbers([self.trainer.current_epoch])

    test_dataloader = train_dataloader

    def state_dict(self):
        return {"calls": len(self.calls)}

    def load_state_dict(self, state_dict):
        self.loaded = state_dict


def test_hooks_run_for_each_call_and_the_datamodule_stays_attached():
    data, model, trainer = Data(), Tally(), make_trainer(max_epochs=2)
    trainer.fit(model, data)
    assert trainer.test(model, verbose=False) == [{"score": 0}] and trainer.datamodule is data
    assert data.calls == ["prepare", "setup fit", "teardown fit", "prepare", "setup test", "teardown test"]


@pytest.mark.parametrize(("every", "loaded_in"), [(0, [0, 0, 0, 0]), (1, [0, 1, 2, 3]), ("2 epochs", [0, 0, 2, 2])])
def test_reloading(every, loaded_in):
    make_trainer(max_epochs=4, reload_dataloaders_every_n_epochs=every).fit(model := Tally(), datamodule=Data())
    assert model.seen == [[epoch] for epoch in loaded_in]


def test_transfer_hooks_run_in_order():
    class Transfers(Data):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 1

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device) * 10

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + 2

    make_trainer(max_epochs=1).fit(model := Tally(), Transfers())
    assert model.seen == [[12]]


def test_its_state_travels_in_checkpoints():
    trainer, fresh = make_trainer(max_epochs=1), Data()
    trainer.fit(Tally(), Data())
    trainer.save_checkpoint("a.ckpt")
    make_trainer().test(Tally(), datamodule=fresh, ckpt_path="a.ckpt", verbose=False)
    assert fresh.loaded == {"calls": 3}


def test_from_datasets_shuffles_only_the_training_data():
    torch.manual_seed(0)
    rows = torch.arange(8.0)
    data = LightningDataModule.from_datasets(rows, [rows, rows[:2]], batch_size=8)
    (shuffled,) = data.train_dataloader()
    assert shuffled.tolist() != rows.tolist() == sorted(shuffled.tolist())
    assert [next(iter(loader)).tolist() for loader in data.val_dataloader()] == [rows.tolist(), [0, 1]]
