"""Seeded random programs give the same hooks, bits, rows and files on both libraries.

The draw keeps clear of the departures in docs/differences.md, which test_departures.py runs on both.
"""

import os
import random

import pytest

from tests.parity.program import Config, assert_parity

pytestmark = pytest.mark.filterwarnings("ignore")


def draw(seed):
    rng = random.Random(seed)

    def sometimes(chance, *values, otherwise=None):
        return rng.choice(values) if rng.random() < chance else otherwise

    config = Config(
        batches=rng.choice([6, 12]),
        short_last_batch=rng.random() < 0.5,
        data=rng.choice(["shuffled", "shuffled", "own generator", "stream", "combined"]),
        val_data=rng.choice([None, "one", "one", "two", "stream", "mixed"]),
        manual=rng.random() < 0.2,
        scheduler=rng.choice([None, "step", "epoch", "plateau"]),
        traced_module_hooks=rng.random() < 0.5,
        datamodule=rng.random() < 0.4,
        lr_monitor=rng.random() < 0.3,
        afterwards=tuple(rng.sample(["validate", "test", "predict", "fit"], rng.randint(0, 2))),
    )
    config.optimizer = rng.choice(["sgd", "adam"] if config.manual else ["sgd", "adam", "adam", "lbfgs"])
    plain = not config.manual and config.optimizer != "lbfgs"
    window, sized = rng.choice([1, 2, 3]) if plain else 1, config.data != "stream"
    options = {
        "max_epochs": rng.randint(1, 4),
        "accumulate_grad_batches": window,
        "log_every_n_steps": rng.choice([1, 2, 5]),
        "num_sanity_val_steps": rng.choice([0, 1, 2, -1]),
        "limit_train_batches": sometimes(0.3, 6, 1.0),
        "limit_val_batches": sometimes(0.2, 1, 2),
        "max_steps": sometimes(0.3, 3, 4, 7),
        "precision": sometimes(0.3 * plain, "64-true", "bf16-mixed", "bf16-true"),
        "gradient_clip_val": sometimes(0.3 * (not config.manual), 0.1),
        "gradient_clip_algorithm": sometimes(0.2, "value"),
        "reload_dataloaders_every_n_epochs": sometimes(0.3, 1, 2),
        "inference_mode": sometimes(0.2, False),
    }
    cadence = rng.choice(["epoch", "epoch", "epochs", "batches", "across epochs", "fraction"])
    if cadence == "epochs":
        options["check_val_every_n_epoch"] = 2
    elif cadence in ("batches", "across epochs"):
        options["val_check_interval"] = window * rng.choice([1, 2])
    elif cadence == "fraction" and sized:
        options["val_check_interval"] = 1 / 3 if window == 2 else 0.5
    config.trainer = {name: value for name, value in options.items() if value is not None}
    if cadence == "across epochs":
        config.trainer["check_val_every_n_epoch"] = None

    cut = "max_steps" in config.trainer
    if rng.random() < 0.15 and window == 1:
        config.stop_at_step, cut = rng.choice([2, 8]), True
        config.trainer["min_epochs"] = sometimes(0.3, 1)
    # Lightning crashes when it clips by value and there is no gradient.
    config.skip_batch = sometimes(0.15 * plain * (window == 1) * ("gradient_clip_algorithm" not in config.trainer), 2)
    every_epoch = cadence == "epoch" and config.val_data
    if every_epoch and not cut:
        config.stopper = sometimes(0.4, {"monitor": "score", "patience": 1}, {"monitor": "weight", "mode": "max"})
        config.saver = sometimes(0.6, {"monitor": "score", "save_top_k": 2}, {"monitor": "weight", "mode": "max"})
    if config.saver is None and (config.val_data or cadence == "epoch"):
        by_step = {"every_n_train_steps": 2, "save_top_k": -1, "filename": "{step:03d}"}
        config.saver = sometimes(0.7, {}, {"save_last": True}, *[by_step] * (not config.manual))
    return config


@pytest.mark.parametrize("seed", range(int(os.environ.get("PARITY_PROGRAMS", 80))))
def test_random_program(tmp_path, seed):
    config = draw(seed)
    print(config)
    assert_parity(config, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        Config({"max_epochs": 2}, workers=2),
        Config({"max_epochs": 3, "limit_train_batches": 2}, workers=2, persistent=True, afterwards=("fit",)),
        Config({"fast_dev_run": 2}, afterwards=("test",)),
        Config({"max_epochs": 2, "overfit_batches": 2}),
        Config({"max_epochs": 2, "overfit_batches": 0.5}, val_data="two"),
        Config({"max_epochs": 2, "limit_train_batches": 0.5, "limit_val_batches": 0.7}, data="combined"),
        Config({"max_epochs": 2, "val_check_interval": 0.4}),
        Config({"max_epochs": 0}),
        Config({"max_epochs": 1, "limit_train_batches": 0}),
        Config({"max_epochs": 1, "limit_val_batches": 0}),
        Config({"max_epochs": 3, "min_steps": 9}, stop_at_step=2),
        Config({"max_epochs": 1, "precision": "16-true"}),
        Config({"max_epochs": 1, "precision": "16-mixed"}),
        Config({"max_epochs": 1, "detect_anomaly": True}),
    ],
    ids=lambda config: str(config.trainer),
)
def test_chosen_program(tmp_path, config):
    assert_parity(config, tmp_path)
