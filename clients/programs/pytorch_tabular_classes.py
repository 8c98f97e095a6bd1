"""Classify rows with PyTorch Tabular: fit, evaluate, summarise, and save and load with the callbacks pickled."""

import json

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

rng = np.random.default_rng(0)
table = pd.DataFrame({"a": rng.normal(size=600), "b": rng.normal(size=600), "kind": rng.choice(list("xyz"), 600)})
table["label"] = (table.a - table.b + 2 * (table.kind == "x") > 0.5).astype(int)
train, val, test = table[:400], table[400:500], table[500:]

if __name__ == "__main__":
    model = TabularModel(
        data_config=DataConfig(target=["label"], continuous_cols=["a", "b"], categorical_cols=["kind"]),
        model_config=CategoryEmbeddingModelConfig(task="classification", layers="16-16", learning_rate=1e-2),
        optimizer_config=OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 3}),
        trainer_config=TrainerConfig(batch_size=50, max_epochs=6, accelerator="cpu", progress_bar="rich"),
        suppress_lightning_logger=True,
    )
    model.fit(train, val, seed=0)
    (scores,) = model.evaluate(test)
    assert scores["test_accuracy"] > 0.85, scores
    model.summary()

    model.save_model("saved")
    pd.testing.assert_frame_equal(TabularModel.load_model("saved").predict(test), model.predict(test))
    print("\n" + json.dumps({**scores, "global_step": model.trainer.global_step}))
