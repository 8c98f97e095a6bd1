"""Train GluonTS's DeepAR, which reloads its best checkpoint, then save, load and sample from the predictor."""

import json
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

HORIZON = 6
noise = np.random.default_rng(0).normal(0, 0.05, (4, 150))
values = 2 + np.sin(np.arange(150) * np.pi / 6 + np.arange(4)[:, None]) + noise


def until(end):
    return ListDataset([{"start": "2020-01-01", "target": row[:end]} for row in values], freq="D")


def error(predictor):
    pl.seed_everything(1)
    medians = [forecast.median for forecast in predictor.predict(until(-HORIZON))]
    return float(np.abs(medians - values[:, -HORIZON:]).mean())


if __name__ == "__main__":
    pl.seed_everything(0)
    estimator = DeepAREstimator(
        freq="D",
        prediction_length=HORIZON,
        lags_seq=[1, 2, 12],
        hidden_size=16,
        lr=1e-2,
        num_batches_per_epoch=20,
        trainer_kwargs={"max_epochs": 4, "accelerator": "cpu"},
    )
    trained = estimator.train_model(until(-2 * HORIZON), validation_data=until(-HORIZON))
    mae = error(trained.predictor)
    assert mae < 0.3, mae

    Path("saved").mkdir()
    trained.predictor.serialize(Path("saved"))
    assert error(Predictor.deserialize(Path("saved"))) == mae
    trainer = trained.trainer
    # truestep sums an epoch's values in a wider type, so a mean may differ in its last bits.
    losses = {name: round(float(trainer.callback_metrics[name]), 6) for name in ("train_loss", "val_loss")}
    print("\n" + json.dumps({"mae": mae, **losses, "global_step": trainer.global_step}))
