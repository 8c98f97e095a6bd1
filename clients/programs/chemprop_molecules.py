"""Predict a property of molecules with Chemprop, whose schedule asks the Trainer for its number of steps."""

import itertools
import json

import torch
from chemprop import data, models, nn
from lightning import pytorch as pl

CHAINS = itertools.product(("C", "CC", "CCC", "CC(C)C"), ("", "O", "N", "C=C"), ("C", "CO", "CCN", "c1ccccc1", "CCl"))
SMILES = ["".join(parts) for parts in CHAINS]


def molecules(smiles):
    return data.MoleculeDataset([data.MoleculeDatapoint.from_smi(s, [float(s.upper().count("C"))]) for s in smiles])


if __name__ == "__main__":
    pl.seed_everything(0)
    train, val = molecules([s for i, s in enumerate(SMILES) if i % 7]), molecules(SMILES[::7])
    scaler = train.normalize_targets()
    val.normalize_targets(scaler)
    head = nn.RegressionFFN(input_dim=32, output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.SumAggregation(), head, max_lr=1e-2, final_lr=1e-3)

    checkpoints = pl.callbacks.ModelCheckpoint("checkpoints", monitor="val_loss", save_last=True)
    trainer = pl.Trainer(max_epochs=12, accelerator="cpu", callbacks=[checkpoints])
    trainer.fit(model, data.build_dataloader(train, batch_size=16), data.build_dataloader(val, shuffle=False))

    test = molecules(SMILES[::7])
    loader = data.build_dataloader(test, shuffle=False)
    best = models.MPNN.load_from_checkpoint(checkpoints.best_model_path)
    (scores,) = trainer.test(best, loader)
    mse = float((torch.cat(trainer.predict(best, loader)) - torch.tensor(test.Y)).square().mean())
    assert abs(mse - scores["test/mse"]) < 1e-4 and mse < 0.3 * test.Y.var(), (mse, scores)
    print("\n" + json.dumps({"mse": mse, "best": float(checkpoints.best_model_score), "steps": trainer.global_step}))
