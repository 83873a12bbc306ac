"""Small models, and a plain loop that keeps what `watch` should find."""

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerview as lv
from tb_layerview._runs.run import log_of


def mlp():
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.25))
    model = nn.Sequential()
    model.add_module("hidden", hidden)
    model.add_module("head", nn.Linear(16, 3))
    return model


def batch(seed, size=8):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)


def loss_of(model, seed):
    x, y = batch(seed)
    return nn.functional.cross_entropy(model(x), y)


def train(model, optimizer, steps, first=1):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_describes(histograms, step, tensor):
    values = tensor.detach().double().numpy().ravel()
    i = histograms.steps.tolist().index(step)
    assert histograms.count[i] == values.size
    found = [histograms.min[i], histograms.max[i], histograms.l2[i]]
    assert found == pytest.approx([values.min(), values.max(), np.linalg.norm(values)], rel=1e-4, abs=1e-9)


def marks_in(log_dir, kind):
    return [mark for mark in log_of(lv.read_run(log_dir)).marks if isinstance(mark, kind)]
