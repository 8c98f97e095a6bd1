"""Forecast with darts: fit with early stopping, reload through its allow-list, train on, and search for a rate."""

import json

import numpy as np
from darts import TimeSeries
from darts.models import NBEATSModel
from pytorch_lightning.callbacks import EarlyStopping

values = np.sin(np.arange(240) * np.pi / 6) + np.random.default_rng(0).normal(0, 0.05, 240)
series = TimeSeries.from_values(values.astype("float32"))
train, val, future = series[:168], series[168:228], series[228:]


def nbeats(**options):
    size = {"num_stacks": 2, "num_layers": 2, "layer_widths": 16}
    return NBEATSModel(24, 12, **size, n_epochs=5, random_state=0, optimizer_kwargs={"lr": 1e-2}, **options)


def error(model):
    return float(np.abs(model.predict(12, series=series[:228]).values() - future.values()).mean())


if __name__ == "__main__":
    on_cpu = {"accelerator": "cpu", "callbacks": [EarlyStopping("val_loss", patience=3)]}
    model = nbeats(model_name="waves", save_checkpoints=True, pl_trainer_kwargs=on_cpu)
    model.fit(train, val_series=val)
    mae = error(model)
    assert mae < 0.2, mae

    model.save("waves.pt")
    assert error(NBEATSModel.load("waves.pt")) == mae
    best = NBEATSModel.load_from_checkpoint("waves", best=True)

    tuned = nbeats(pl_trainer_kwargs={"accelerator": "cpu"})
    tuned.load_weights("waves.pt")
    tuned.fit(train, epochs=1)

    rate = nbeats(pl_trainer_kwargs={"accelerator": "cpu"}).lr_find(train, num_training=40).suggestion()
    assert 1e-8 < rate < 1, rate
    print("\n" + json.dumps({"mae": mae, "best_mae": error(best), "tuned_mae": error(tuned)}))
