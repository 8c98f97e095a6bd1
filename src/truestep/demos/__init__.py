"""Small models and data for bug reports, tests and first steps."""

from truestep.demos.boring_classes import BoringDataModule, BoringModel, DemoModel
from truestep.demos.lstm import LightningLSTM, SequenceSampler, SimpleLSTM
from truestep.demos.transformer import LightningTransformer, Transformer, WikiText2

__all__ = [
    "BoringDataModule",
    "BoringModel",
    "DemoModel",
    "LightningLSTM",
    "LightningTransformer",
    "SequenceSampler",
    "SimpleLSTM",
    "Transformer",
    "WikiText2",
]
