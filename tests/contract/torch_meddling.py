"""Things that loops do to a PyTorch model between two steps."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tests.contract.job import BATCH, DEVICE, FEATURES, WIDTH


def resize_a_buffer(model):
    model.noise[0].running_mean.resize_(8 * WIDTH).resize_(WIDTH)
    model.seen.resize_(4 * len(model.seen)).fill_(1)


def swap_a_layer(model):
    model.out = nn.Linear(WIDTH, 1).to(DEVICE)


def train_a_copy(model):
    twin = copy.deepcopy(model).eval()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules())
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(3):
        twin(torch.ones(3, FEATURES, device=DEVICE)).sum().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()


def pickle_it(model):
    torch.save(model, saved := io.BytesIO())
    assert b"layerview" not in saved.getvalue()


def train_in_another_thread(model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train_a_copy, model).result()


def take_a_saliency_map_in_another_thread(model):
    x = torch.linspace(1, 2, 2 * BATCH * FEATURES, device=DEVICE).reshape(-1, FEATURES).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: model(x).sum().backward(inputs=[x])).result()


def replace_the_optimizer(model):
    """Each framework has its own way."""


MEDDLING = {
    act.__name__: act
    for act in (
        resize_a_buffer,
        swap_a_layer,
        train_a_copy,
        pickle_it,
        train_in_another_thread,
        take_a_saliency_map_in_another_thread,
        replace_the_optimizer,
    )
}


def meddle(job, step, model):
    """Before `step`. Returns the optimizer that is to take over, if any."""
    acts = job.meddling.get(step, [])
    for act in filter(MEDDLING.__contains__, acts):
        MEDDLING[act](model)
    if {"swap_a_layer", "replace_the_optimizer"}.intersection(acts):
        return (torch.optim.Adam if step % 2 else torch.optim.SGD)(model.parameters(), job.rate)
    return None
