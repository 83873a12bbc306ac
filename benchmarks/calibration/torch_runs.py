"""Plain PyTorch loops under `watch`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import tb_layerview as lv
from benchmarks.calibration import data, networks
from tb_layerview.torch import watch

FREQUENCY = "10 steps"
BATCH = 32


def optimizer(name, lr, **options):
    return lambda parameters: getattr(torch.optim, name)(parameters, lr=lr, **options)


def warm_cosine(step, steps):
    return step / 50 if step < 50 else (1 + math.cos(math.pi * (step - 50) / (steps - 50))) / 2


@dataclass
class Loop:
    """What a fault may reach into."""

    model: torch.nn.Module
    step: int = 0
    before_step: list = field(default_factory=list)
    left_out: set = field(default_factory=set)
    spoil: Callable = lambda x, y: (x, y)


@dataclass(frozen=True)
class Supervised:
    network: Callable
    optimizer: Callable
    data: Callable = data.digits
    loss: Callable = functional.cross_entropy
    rate: Callable = lambda step, steps: 1.0
    float16: bool = False
    loss_scaling: bool = True
    length: int = 1
    """Times the usual number of steps."""
    plant: Callable = lambda loop: None

    def __call__(self, log_dir, seed, steps):
        torch.manual_seed(seed)
        steps *= self.length
        x, y, *held_out = map(torch.as_tensor, self.data())
        loop = Loop(self.network())
        self.plant(loop)
        learned = [p for p in loop.model.parameters() if p.requires_grad and p not in loop.left_out]
        optimizer = self.optimizer(learned)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rate(step, steps))
        scaler = torch.amp.GradScaler("cpu", enabled=self.float16 and self.loss_scaling)
        config = {"precision": "mixed_float16" if self.float16 else "float32"}
        with lv.Recorder(log_dir, histogram_freq=FREQUENCY, config=config) as recorder:
            watch(loop.model, optimizer, scaler=scaler if scaler.is_enabled() else None)
            for loop.step in range(1, steps + 1):
                for action in loop.before_step:
                    action()
                chosen = torch.randint(len(x), (BATCH,))
                loop.model.zero_grad()
                loss = self._loss(loop.model, *loop.spoil(x[chosen], y[chosen]))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                recorder.log_scalars({"loss": loss}, step=loop.step)
                if loop.step % 25 == 0:
                    with torch.no_grad():
                        loss = self._loss(loop.model.eval(), *held_out)
                    loop.model.train()
                    recorder.log_epoch({"loss": loss}, step=loop.step, split="validation")

    def _loss(self, model, x, y):
        with torch.autocast("cpu", torch.float16, enabled=self.float16):
            return self.loss(model(x).float(), y)


@dataclass(frozen=True)
class Adversarial:
    plant: Callable = lambda loop: None

    def __call__(self, log_dir, seed, steps):
        torch.manual_seed(seed)
        x = torch.as_tensor(data.digits()[0])
        loop = Loop(networks.gan())
        self.plant(loop)
        generator, critic = loop.model
        optimizers = [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in (critic, generator)]
        with lv.Recorder(log_dir, histogram_freq=FREQUENCY) as recorder:
            watch(critic, optimizers[0], name="critic")
            watch(generator, optimizers[1], name="generator")
            for loop.step in range(1, steps + 1):
                for action in loop.before_step:
                    action()
                real, fake = x[torch.randint(len(x), (BATCH,))], generator(torch.randn(BATCH, 8))
                critic_loss = (
                    functional.softplus(-critic(real)) + functional.softplus(critic(fake.detach()))
                ).mean()
                _descend(optimizers[0], critic_loss)
                generator_loss = functional.softplus(-critic(fake)).mean()
                _descend(optimizers[1], generator_loss)
                losses = {"critic_loss": critic_loss, "generator_loss": generator_loss}
                recorder.log_scalars(losses, step=loop.step)


def _descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def pretrained(model):
    """Trained on the digits 0 to 4, unrecorded, and then frozen."""
    x, y = map(torch.as_tensor, data.digits()[:2])
    x, y = x[y < 5], y[y < 5]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        chosen = torch.randint(len(x), (BATCH,))
        _descend(optimizer, functional.cross_entropy(model(x[chosen]), y[chosen]))
    model.zero_grad()
    return model.requires_grad_(False)


def lora_mlp():
    model = pretrained(networks.mlp(2))
    for name in ("dense_1", "dense_2", "head"):
        setattr(model, name, networks.Lora(getattr(model, name)))
    return model


def frozen_cnn():
    model = pretrained(networks.cnn())
    model.dense.requires_grad_(True)
    model.head = torch.nn.Linear(32, 10)
    return model
