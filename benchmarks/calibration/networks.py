"""Tiny PyTorch models."""

from collections import OrderedDict

import torch
from torch import nn


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def stack(widths, activation=nn.ReLU):
    """dense_1, act_1, dense_2, ..., head."""
    layers = {}
    for i in range(1, len(widths) - 1):
        layers[f"dense_{i}"] = nn.Linear(widths[i - 1], widths[i])
        layers[f"act_{i}"] = activation()
    return chain(**layers, head=nn.Linear(*widths[-2:]))


def mlp(depth=3, activation=nn.ReLU):
    return stack([64, *[48] * depth, 10], activation)


def regressor(depth=2, activation=nn.Tanh):
    return stack([16, *[32] * depth, 1], activation)


def autoencoder():
    decoder = stack([12, 48, 64]).append(nn.Sigmoid())
    return chain(encoder=stack([64, 48, 12]), decoder=decoder)


def cnn():
    return chain(
        image=nn.Unflatten(1, (1, 8, 8)),
        conv_1=nn.Conv2d(1, 8, 3),
        act_1=nn.ReLU(),
        conv_2=nn.Conv2d(8, 16, 3, stride=2),
        norm=nn.BatchNorm2d(16),
        act_2=nn.ReLU(),
        flat=nn.Flatten(),
        dense=nn.Linear(64, 32),
        act_3=nn.ReLU(),
        head=nn.Linear(32, 10),
    )


class Residual(nn.Sequential):
    """Starts as the identity."""

    def __init__(self, width):
        layers = {"dense": nn.Linear(width, width), "act": nn.ReLU(), "norm": nn.BatchNorm1d(width)}
        super().__init__(OrderedDict(layers))
        nn.init.zeros_(self.norm.weight)

    def forward(self, x):
        return x + super().forward(x)


def residual():
    blocks = {f"block_{i}": Residual(32) for i in (1, 2, 3)}
    return chain(stem=nn.Linear(64, 32), **blocks, head=nn.Linear(32, 10))


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTM, **options):
        super().__init__()
        self.embed = nn.Embedding(500, 16)
        self.rnn = cell(16, 24, batch_first=True, **options)
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm_1 = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.norm_2 = nn.LayerNorm(width)
        self.mlp = stack([width, 2 * width, width], nn.GELU)

    def forward(self, x):
        h = self.norm_1(x)
        scores = self.query(h) @ self.key(h).transpose(1, 2) / h.shape[-1] ** 0.5
        x = x + self.mix(scores.softmax(-1) @ self.value(h))
        return x + self.mlp(self.norm_2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(500, 16)
        self.position = nn.Parameter(torch.zeros(12, 16))
        self.block_1, self.block_2 = Block(16), Block(16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.block_2(self.block_1(self.embed(x) + self.position)).mean(1))


class Lora(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def gan():
    generator = stack([8, 48, 48, 64]).append(nn.Sigmoid())
    return chain(generator=generator, critic=stack([64, 48, 24, 1], lambda: nn.LeakyReLU(0.2)))
