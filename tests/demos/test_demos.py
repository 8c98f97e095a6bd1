import importlib
from pathlib import Path

import pytest
import torch

import truestep
from truestep import demos

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TEXT = "a b c\n\nb d e f g h\n" * 200


def on_both(program, module="boring_classes"):
    results = []
    for name in ("truestep", "lightning.pytorch"):
        library, found = importlib.import_module(name), importlib.import_module(f"{name}.demos.{module}")
        torch.manual_seed(0)
        results.append(program(library, found))
    return results


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("BoringModel", None),
        ("ManualOptimBoringModel", "BoringDataModule"),
        ("BoringModel", "BoringDataModuleNoLen"),
        ("DemoModel", "BoringDataModule"),
    ],
)
def test_boring_classes_train_to_lightnings_weights(model, data):
    def program(library, found):
        module = getattr(found, model)()
        trainer = library.Trainer(max_epochs=2, limit_train_batches=4, limit_val_batches=2, **QUIET)
        trainer.fit(module, datamodule=data and getattr(found, data)())
        return module.state_dict()

    torch.testing.assert_close(*on_both(program), rtol=0, atol=0)


def test_other_classes_give_lightnings_values():
    def program(_, found):
        data = found.IterableBoringDataModule()
        data.setup("fit")
        rows = [list(found.RandomDictDataset(2, 3)), list(found.RandomIterableDatasetWithLen(2, 3))]
        return rows, [list(loader) for loader in data.val_dataloader()], found.Net()(torch.randn(2, 1, 28, 28))

    torch.testing.assert_close(*on_both(program), rtol=0, atol=0)


def test_the_lstm_and_its_data_give_lightnings_values():
    Path("wikitext-2.txt").write_text(TEXT)

    def program(_, found):
        model, words = found.SimpleLSTM(9, 8, 6, 2), found.WikiText2(Path(), block_size=4, download=False)
        output = model(torch.stack(words[1]), model.init_hidden(2))
        return output, len(words), words.vocab_size, list(found.SequenceSampler(range(11), 3))

    torch.testing.assert_close(*on_both(program, "lstm"), rtol=0, atol=0)


def test_each_position_has_its_own_encoding():
    ours, theirs = on_both(lambda _, found: found.PositionalEncoding(4, 0.0)(torch.zeros(1, 3, 4))[0], "transformer")
    angles = torch.tensor([[0.0, 0.0], [1, 0.01], [2, 0.02]])
    torch.testing.assert_close((ours[:, ::2], ours[:, 1::2]), (angles.sin(), angles.cos()))
    assert torch.equal(theirs[0], theirs[1])
    weights = on_both(lambda _, found: found.Transformer(9, 8, 2, 6, 1).state_dict(), "transformer")
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LightningTransformer", "LightningLSTM"])
def test_language_models_fetch_their_corpus_and_train(name, tmp_path, monkeypatch):
    (source := tmp_path / "corpus.txt").write_text(TEXT)
    monkeypatch.setattr(demos.WikiText2, "URL", source.as_uri())
    model = getattr(demos, name)(vocab_size=9)
    if name == "LightningLSTM":
        model.model = demos.SimpleLSTM(9, 8, 8, 2)
    before = model.model.decoder.weight.clone()
    truestep.Trainer(max_steps=2, **QUIET).fit(model)
    assert Path("data/wikitext-2.txt").read_text() == TEXT
    assert not torch.equal(before, model.model.decoder.weight)
