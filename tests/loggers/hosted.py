"""Shared by the tests of the hosted loggers. Import it before any client: it keeps them all off the network."""

import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_DISABLE_GIT="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    DO_NOT_TRACK="true",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_START_ONLINE="false",
    COMET_DISABLE_AUTO_LOGGING="1",
    COMET_AUTO_LOG_ENV_DETAILS="false",  # These include asking a cloud's metadata service.
    COMET_AUTO_LOG_CO2="false",
    COMET_AUTO_LOG_GIT_METADATA="false",
    COMET_AUTO_LOG_GIT_PATCH="false",
    COMET_AUTO_LOG_OUTPUT_LOGGER="false",
)
for name in ("MLFLOW_TRACKING_URI", "WANDB_PROJECT", "WANDB_RUN_ID", "COMET_EXPERIMENT_KEY", "COMET_PROJECT_NAME"):
    os.environ.pop(name, None)

import torch  # noqa: E402

import truestep  # noqa: E402


def fit(logger, library=truestep, epochs=2, ckpt_path=None, lr=0.25, fail_at=None, savers=None, **saving):
    """Train one weight for two batches an epoch. `score` falls by one with each step."""

    class Model(library.LightningModule):
        def __init__(self, lr, sizes, act):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            if self.global_step == fail_at:
                raise ZeroDivisionError
            self.log("score", 10.0 - self.global_step)
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    trainer = library.Trainer(
        logger=logger,
        max_epochs=epochs,
        log_every_n_steps=1,
        callbacks=savers or library.callbacks.ModelCheckpoint(**saving),
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(lr, {"in": 1, "out": [2, 3]}, "relu"), torch.utils.data.DataLoader([0, 1]), ckpt_path=ckpt_path)
    return trainer
