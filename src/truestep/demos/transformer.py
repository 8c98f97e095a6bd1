"""A small Transformer language model, and the WikiText-2 corpus."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from truestep.core import LightningModule


class PositionalEncoding(nn.Module):
    """Adds to each position of a (batch, position, dim) tensor its own mix of sines and cosines."""

    def __init__(self, dim: int, dropout: float = 0.1, max_len: int = 5000) -> None:
        super().__init__()
        self.dim, self.max_len, self.dropout = dim, max_len, nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        if x.shape[1] > self.max_len:
            raise ValueError(f"The sequence has {x.shape[1]} positions, and `max_len` is {self.max_len}.")
        frequencies = 10_000 ** (-torch.arange(0, self.dim, 2, device=x.device) / self.dim)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        return self.dropout(x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, : self.dim].to(x.dtype))


class Transformer(nn.Module):
    """An encoder and a decoder. Gives the log-probabilities of the words, a row for each position of the batch."""

    def __init__(
        self,
        vocab_size: int = 33278,
        ninp: int = 200,
        nhead: int = 2,
        nhid: int = 200,
        nlayers: int = 2,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.ninp, self.vocab_size = ninp, vocab_size
        self.pos_encoder, self.embedding = PositionalEncoding(ninp, dropout), nn.Embedding(vocab_size, ninp)
        self.transformer = nn.Transformer(ninp, nhead, nlayers, nlayers, nhid, dropout, batch_first=True)
        self.decoder = nn.Linear(ninp, vocab_size)

    def generate_square_subsequent_mask(self, size: int) -> Tensor:
        return nn.Transformer.generate_square_subsequent_mask(size, self.decoder.weight.device)

    def forward(self, inputs: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = self.generate_square_subsequent_mask(target.shape[1]) if mask is None else mask
        embedded = [self.pos_encoder(self.embedding(words) * math.sqrt(self.ninp)) for words in (inputs, target)]
        return F.log_softmax(self.decoder(self.transformer(*embedded, tgt_mask=mask)), dim=-1).flatten(0, 1)


class Dictionary:
    """Numbers words in the order in which they first come."""

    def __init__(self) -> None:
        self.word2idx: dict[str, int] = {}
        self.idx2word: list[str] = []

    def add_word(self, word: str) -> int:
        if word not in self.word2idx:
            self.word2idx[word] = len(self)
            self.idx2word.append(word)
        return self.word2idx[word]

    def __len__(self) -> int:
        return len(self.idx2word)


def tokenize(path: Path) -> tuple[Tensor, Dictionary]:
    """The number of each word in a text file, with "<eos>" after each line."""
    dictionary = Dictionary()
    with open(path, encoding="utf-8-sig") as lines:
        numbers = [dictionary.add_word(word) for line in lines for word in (*line.split(), "<eos>")]
    return torch.tensor(numbers), dictionary


class WikiText2(Dataset[tuple[Tensor, Tensor]]):
    """Blocks of words from `data_dir/wikitext-2.txt`, each with the block that starts one word later."""

    URL = "https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2/train.txt"

    def __init__(self, data_dir: Path = Path("data"), block_size: int = 35, download: bool = True) -> None:
        self.path, self.block_size = Path(data_dir, "wikitext-2.txt"), block_size
        if download:
            self.download(self.path)
        self.data, self.dictionary = tokenize(self.path)

    @classmethod
    def download(cls, destination: Path) -> None:
        """Fetch the corpus, unless the file exists."""
        if not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(cls.URL, str(destination))

    @property
    def vocab_size(self) -> int:
        return len(self.dictionary)

    def __len__(self) -> int:
        return max(len(self.data) // self.block_size - 1, 0)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self.block_size
        return self.data[start : start + self.block_size], self.data[start + 1 : start + 1 + self.block_size]


class LightningTransformer(LightningModule):
    def __init__(self, vocab_size: int = 33278) -> None:
        super().__init__()
        self.model = Transformer(vocab_size)

    def forward(self, inputs: Tensor, target: Tensor) -> Any:
        return self.model(inputs, target)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return F.nll_loss(self(*batch), batch[1].flatten())

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def prepare_data(self) -> None:
        WikiText2()

    def train_dataloader(self) -> Any:
        return DataLoader(WikiText2())
