"""Two workers of a local Ray that contacts nothing else."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

# Without the second, Ray finds its own address by opening a socket to a public one.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

FOLDER = Path.cwd()


def train():
    import torch

    import truestep

    class Model(truestep.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            return -self.w * batch.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    trainer, model = truestep.Trainer(accelerator="cpu", max_epochs=1, logger=False), Model()
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8)))
    (FOLDER / f"{trainer.global_rank}.json").write_text(json.dumps([model.w.item(), trainer.world_size]))


# Even with no dashboard and no usage reports, Ray's API server asks cloud metadata addresses where it runs.
with (
    mock.patch("ray._private.node.Node.start_api_server"),
    tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path,
):
    local = {"address": "local", "_node_ip_address": "127.0.0.1", "_temp_dir": short_path, "include_dashboard": False}
    ray.init(num_cpus=2, num_gpus=0, resources={"TPU": 0}, object_store_memory=80 * 2**20, **local)
    try:
        TorchTrainer(
            train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=str(FOLDER))
        ).fit()
    finally:
        ray.shutdown()
