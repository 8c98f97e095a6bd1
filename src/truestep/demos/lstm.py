"""An LSTM language model whose state runs on from batch to batch."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Sampler

from truestep.core import LightningModule
from truestep.demos.transformer import WikiText2


class SimpleLSTM(nn.Module):
    """Gives the log-probabilities of the next words, a row for each position of the batch, and its new state."""

    def __init__(
        self, vocab_size: int = 33278, ninp: int = 512, nhid: int = 512, nlayers: int = 4, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.vocab_size, self.nlayers, self.nhid = vocab_size, nlayers, nhid
        self.drop, self.encoder = nn.Dropout(dropout), nn.Embedding(vocab_size, ninp)
        self.rnn = nn.LSTM(ninp, nhid, nlayers, dropout=dropout, batch_first=True)
        self.decoder = nn.Linear(nhid, vocab_size)
        self.init_weights()

    def init_weights(self) -> None:
        for layer in (self.encoder, self.decoder):
            nn.init.uniform_(layer.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def init_hidden(self, batch_size: int) -> tuple[Tensor, ...]:
        return self.decoder.weight.new_zeros(2, self.nlayers, batch_size, self.nhid).unbind()

    def forward(self, input: Tensor, hidden: Any) -> tuple[Tensor, Any]:
        output, hidden = self.rnn(self.drop(self.encoder(input)), hidden)
        return F.log_softmax(self.decoder(self.drop(output)).flatten(0, 1), dim=1), hidden


class SequenceSampler(Sampler[list[int]]):
    """Batches in which each row goes on where that row of the last batch ended."""

    def __init__(self, dataset: Sized, batch_size: int) -> None:
        self.dataset, self.batch_size, self.chunk_size = dataset, batch_size, len(dataset) // batch_size

    def __iter__(self) -> Iterator[list[int]]:
        return (list(range(first, len(self) * self.batch_size, len(self))) for first in range(len(self)))

    def __len__(self) -> int:
        return self.chunk_size


class LightningLSTM(LightningModule):
    def __init__(self, vocab_size: int = 33278) -> None:
        super().__init__()
        self.model = SimpleLSTM(vocab_size)
        self.hidden: Any = None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        output, hidden = self.model(batch[0], self.hidden)
        self.hidden = tuple(state.detach() for state in hidden)
        self.log("train_loss", loss := F.nll_loss(output, batch[1].flatten()), prog_bar=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.hidden = None

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=20.0)

    def prepare_data(self) -> None:
        WikiText2()

    def train_dataloader(self) -> Any:
        dataset = WikiText2()
        return DataLoader(dataset, batch_sampler=SequenceSampler(dataset, batch_size=20))
