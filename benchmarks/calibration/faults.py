"""Faults to plant in a PyTorch loop. Each returns a function of the loop."""

import torch


def _on_output(path, change, since):
    def plant(loop):
        def hook(module, inputs, output):
            return change(output) if loop.step >= since and module.training else None

        loop.model.get_submodule(path).register_forward_hook(hook)

    return plant


def log_of_negative(path, since):
    return _on_output(path, torch.log, since)


def root_of_zero(path, since):
    """Finite on the way forward, NaN on the way back."""
    return _on_output(path, lambda x: x + (x - x.detach()).square().sqrt(), since)


def detached(path, since=0):
    return _on_output(path, torch.Tensor.detach, since)


def scaled_output(path, factor):
    return _on_output(path, lambda x: x * factor, 0)


def negative_bias(path, step):
    def plant(loop):
        bias = loop.model.get_submodule(path).bias
        loop.before_step.append(lambda: loop.step == step and torch.nn.init.constant_(bias, -30.0))

    return plant


def scaled_weights(factor, *paths):
    """Without `paths`, all matrices."""

    def plant(loop):
        for path in paths or [""]:
            for weight in loop.model.get_submodule(path).parameters():
                if weight.ndim > 1:
                    weight.data.mul_(factor)

    return plant


def left_out(path):
    return lambda loop: loop.left_out.update(loop.model.get_submodule(path).parameters())


def spoiled(change, step=None):
    """Changes one batch, or without `step` all of them."""

    def plant(loop):
        loop.spoil = lambda x, y: change(x, y) if step in (None, loop.step) else (x, y)

    return plant
