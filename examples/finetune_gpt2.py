"""Fine-tune distilbert/distilgpt2 on a UTF-8 text file. Stop it at any time: the same command carries on."""

import argparse
import hashlib
import re
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep as L
from truestep.callbacks import ModelCheckpoint
from truestep.loggers import CSVLogger

MODEL = "distilbert/distilgpt2"
PADDING = -100
FEWEST_PIECES = 10


class LanguageModel(L.LightningModule):
    def __init__(self, lr, layers):
        super().__init__()
        self.save_hyperparameters()
        self.gpt = AutoModelForCausalLM.from_pretrained(MODEL).train()
        if layers:
            self.gpt.requires_grad_(False)
            self.gpt.transformer.h[-layers:].requires_grad_(True)

    def count_tokens(self, batch):
        """The tokens that the loss is a mean over. They weigh the batch, and drive the limit and the validations."""
        return int((batch[:, 1:] != PADDING).sum())

    def loss(self, batch):
        # Padding is on the right, where causal attention hides it from every real token.
        logits = self.gpt(batch[:, :-1].clamp(min=0), use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=PADDING)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_window=True, batch_size=self.count_tokens(batch), sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=self.count_tokens(batch), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)


class Text(L.LightningDataModule):
    """Paragraphs, cut into pieces that each predict at most `length` tokens. The last tenth is for validation."""

    def __init__(self, text, length, batch_size):
        super().__init__()
        self.save_hyperparameters(ignore="text")
        tokenizer, self.pieces = AutoTokenizer.from_pretrained(MODEL), []
        for paragraph in filter(None, map(str.strip, re.split(r"\n\s*\n", text))):
            words = tokenizer.encode(paragraph, split_special_tokens=True, verbose=False)
            tokens = torch.tensor([tokenizer.bos_token_id, *words, tokenizer.eos_token_id])
            self.pieces += [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
        self.split = len(self.pieces) - len(self.pieces) // 10

    def train_dataloader(self):
        return DataLoader(self.pieces[: self.split], self.hparams.batch_size, shuffle=True, collate_fn=pad)

    def val_dataloader(self):
        return DataLoader(self.pieces[self.split :], self.hparams.batch_size, collate_fn=pad)


def pad(pieces):
    return pad_sequence(pieces, batch_first=True, padding_value=PADDING)


def read(path):
    """The file's text, without a byte order mark and with plain line ends."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SystemExit(f"{path} is not UTF-8 text. Save it as plain text in UTF-8.")
    if not text.strip():
        raise SystemExit(f"{path} is empty.")
    return text.strip()


def between(low, high):
    def number(text):
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"give a number from {low} to {high}, not {text}")
        return int(text)

    return number


def arguments(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", help="the text, with a blank line between paragraphs")
    parser.add_argument("--out", default="demo_runs/gpt2", help="the folder for the logs and checkpoints")
    parser.add_argument("--tokens", default="100k", help="how many tokens to train on")
    parser.add_argument("--validate-every", default="20k", help="the tokens between validations, each with a save")
    parser.add_argument("--length", type=between(1, 1024), default=128, help="the most tokens in a sequence")
    parser.add_argument("--batch-size", type=between(1, 4096), default=4, help="the sequences in a batch")
    parser.add_argument("--accumulate", type=between(1, 4096), default=4, help="the batches in an update")
    parser.add_argument("--layers", type=between(0, 6), default=0, help="train only so many top layers; 0 trains all")
    parser.add_argument("--lr", type=float, default=5e-5, help="the learning rate")
    return parser.parse_args(words)


def main(words=None):
    options = arguments(words)
    L.seed_everything(0)
    text = read(options.file)
    data = Text(text, options.length, options.batch_size)
    if len(data.pieces) < FEWEST_PIECES:
        raise SystemExit(
            f"{options.file} is too short: it makes {len(data.pieces)} sequences, and training with validation needs "
            f"{FEWEST_PIECES}. Give more text, or a smaller --length."
        )
    # Another text or other settings get another folder, so that a restart never takes up the wrong run.
    experiment = (text, options.length, options.batch_size, options.accumulate, options.layers, options.lr)
    version = hashlib.sha256(repr(experiment).encode()).hexdigest()[:8]
    saver = ModelCheckpoint(monitor="val_loss", save_last="link")
    trainer = L.Trainer(
        max_steps=f"{options.tokens} tokens",
        val_check_interval=f"{options.validate_every} tokens",
        validate_at_end=True,
        accumulate_grad_batches=options.accumulate,
        loss_weighting="tokens",
        gradient_clip_val=1.0,
        callbacks=[saver],
        logger=CSVLogger(options.out, name="", version=version),
        log_every_n_steps=1,
    )
    model = LanguageModel(options.lr, options.layers)
    trainer.fit(model, data, ckpt_path="last")  # With no checkpoint there yet, this is a first start.
    if saver.best_model_path:
        print(f"The best validation loss is {saver.best_model_score:.3f} a token, in {saver.best_model_path}")
    return model


if __name__ == "__main__":
    main()
