"""Runs a job in a hand-written PyTorch loop."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import tb_layerview as lv
from tests.contract import torch_meddling
from tests.contract.job import DEVICE, FEATURES, UNMASKED, WIDTH, recorder_options

KERNEL = "weight"
MEDDLING = [*torch_meddling.MEDDLING, "go_on_in_another_thread"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def masked(x):
    return x.masked_fill(torch.arange(WIDTH, device=x.device) >= UNMASKED, -torch.inf)


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.first = nn.Linear(FEATURES, WIDTH)
        self.noise = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.25)) if job.stochastic else None
        self.mask = Apply(masked)
        self.softmax = nn.Softmax(-1)
        self.gate, self.fault = nn.Linear(1, 1, bias=False), Apply(getattr(torch, job.fault))
        self.cell = Apply(lambda x: 2 * x) if job.cell else None
        self.out = nn.Linear(WIDTH, 1)
        self.bounded = job.bounded
        self.first.requires_grad_(not job.frozen)
        if job.meddling:
            self.register_buffer("seen", torch.ones(1))
        nn.init.ones_(self.gate.weight)
        if job.complex_weight:
            self.out.phase = nn.Parameter(torch.full((4,), 3 + 4j), requires_grad=False)

    def forward(self, x):
        if self.cell:
            x = self.cell(0 * x) + self.cell(x)
        hidden = self.noise(self.first(x)) if self.noise else self.first(x)
        output = self.out(self.softmax(self.mask(hidden)) + self.fault(self.gate(x[:, :1])))
        return output.sigmoid() if self.bounded else output


def build(job, cls=Model):
    torch.manual_seed(0)
    model = cls(job).to(DEVICE)
    return model, (torch.optim.Adam if job.adam else torch.optim.SGD)(model.parameters(), job.rate)


def weights_of(model):
    return {name.replace(".", "/"): value.cpu().clone().numpy() for name, value in model.state_dict().items()}


def train(job, log_dir=None):
    """Returns the final weights by path. Without a `log_dir` the run is not watched."""
    model, optimizer = build(job)
    scaler = torch.amp.GradScaler(DEVICE, job.loss_scale or 1.0, enabled=bool(job.loss_scale))
    options = dict(job.options)

    def step(optimizer, x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        lv.log_scalars({"loss": loss})

    recording = lv.Recorder(log_dir, **recorder_options(options)) if log_dir else contextlib.nullcontext()
    with recording as recorder, ThreadPoolExecutor(1) as pool:
        if log_dir:
            lv.torch.watch(model, optimizer, **options)
        elsewhere = False
        for number, batch in enumerate(
            zip(*(torch.tensor(x, device=DEVICE) for x in (job.x, job.y)), strict=True), 1
        ):
            optimizer = torch_meddling.meddle(job, number, model) or optimizer
            elsewhere ^= "go_on_in_another_thread" in job.meddling.get(number, ())
            work = functools.partial(step, optimizer, *batch)
            pool.submit(work).result() if elsewhere else work()
            if recorder and recorder.should_stop:
                break
    return weights_of(model)
