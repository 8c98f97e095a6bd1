"""Embed cells with scvi-tools, which subclasses the Trainer, its bar, its logger, EarlyStopping and ModelCheckpoint."""

import json
import os

import scvi
from scvi.train import SaveCheckpoint

if __name__ == "__main__":
    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid(batch_size=150, n_genes=40)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
    checkpoints = SaveCheckpoint("checkpoints", monitor="elbo_validation", load_best_on_end=True)
    model.train(
        max_epochs=6,
        batch_size=64,
        train_size=0.8,
        accelerator="cpu",
        early_stopping=True,
        enable_checkpointing=True,
        callbacks=[checkpoints],
        plan_kwargs={"lr": 1e-2, "reduce_lr_on_plateau": True},
    )
    elbo = model.history["elbo_validation"].to_numpy(dtype=float).ravel()
    assert elbo[-1] < elbo[0], elbo

    latent = model.get_latent_representation()
    best = scvi.model.SCVI.load(checkpoints.best_model_path, cells)
    assert (best.get_latent_representation() == latent).all()
    result = {"elbo": elbo.tolist(), "latent": float(abs(latent).mean()), "files": sorted(os.listdir("checkpoints"))}
    print("\n" + json.dumps(result))
