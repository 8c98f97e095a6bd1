"""The networks that the benchmarks train. Each gives logits whose last dimension is the classes."""

import torch
from torch import nn
from torch.nn import functional


def loss_of(network, batch):
    inputs, targets = batch
    logits = network(inputs)
    if targets.ndim > 1:
        logits, targets = logits.flatten(0, -2), targets.flatten()
    return functional.cross_entropy(logits, targets)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def convnet():
    def stage(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*stage(3, 16), *stage(16, 32), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(normed_conv(before, after, 3, stride), nn.ReLU(), normed_conv(after, after, 3, 1))
        self.skip = nn.Identity() if stride == 1 else normed_conv(before, after, 1, stride)

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x))


def normed_conv(before, after, kernel, stride):
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))


def resnet18(width=64):
    """With the usual stem for 32x32 images: one 3x3 convolution and no pooling."""
    layers = [normed_conv(3, width, 3, 1), nn.ReLU(), Residual(width, width, 1), Residual(width, width, 1)]
    for _ in range(3):
        layers += [Residual(width, 2 * width, 2), Residual(2 * width, 2 * width, 1)]
        width *= 2
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """A causal language model, by default of GPT-2's size, with the vocabulary padded to a multiple of 64."""

    def __init__(self, vocabulary=50304, length=1024, width=768, heads=12, layers=12):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens):
        return functional.linear(self.blocks(self.tokens(tokens) + self.positions), self.tokens.weight)


def labelled(rows, *shape):
    """Random inputs of this shape, and one of ten classes for each."""
    return torch.utils.data.TensorDataset(torch.randn(rows, *shape), torch.randint(10, (rows,)))


def text(rows, vocabulary, length):
    """Random tokens, and the token after each."""
    tokens = torch.randint(vocabulary, (rows, length + 1))
    return torch.utils.data.TensorDataset(tokens[:, :-1].clone(), tokens[:, 1:].clone())
