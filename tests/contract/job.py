"""One small training job, described so that every framework can run it.

The model is `out(softmax(mask(first(x))) + fault(gate(x[:, :1])))`, and the loss its mean squared error.
`mask` gives -Inf on purpose. `gate` starts as the identity, so the data decides what `fault` is given.
"""

import os
from dataclasses import dataclass, field

import numpy as np

BATCH, FEATURES, WIDTH, UNMASKED = 8, 4, 8, 6
DEVICE = os.environ.get("LAYERVIEW_TEST_DEVICE", "cpu")


@dataclass
class Job:
    steps: int = 8
    fault: str = "abs"
    """The name of a function that NumPy and every framework have."""
    rate: float = 0.01
    adam: bool = False
    stochastic: bool = False
    """Adds batch normalization and dropout."""
    loss_scale: float | None = None
    cell: bool = False
    """Adds a layer `cell` that doubles its input. It is called on zeros, and then on `x`."""
    complex_weight: bool = False
    """Adds the weight `out/phase`, of four times 3 + 4j."""
    frozen: bool = False
    """Freezes `first`."""
    bounded: bool = False
    """Ends with a sigmoid, which cannot reach the targets."""
    meddling: dict = field(default_factory=dict)
    """By step, what is done to the model before it: names from the framework's `MEDDLING`."""
    options: dict = field(default_factory=dict)
    """Of those that the callback takes: `histogram_freq`, `kinds`, `include`, `on_finding` and so on."""

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.x = rng.standard_normal((self.steps, BATCH, FEATURES)).astype("float32")
        self.x[..., 0] = np.abs(self.x[..., 0]) + 1
        self.y = self.x[..., 1:2] * self.x[..., 2:3]

    def first_steps(self, count):
        shorter = Job(**{**{name: getattr(self, name) for name in self.__dataclass_fields__}, "steps": count})
        shorter.x, shorter.y = self.x[:count], self.y[:count]
        return shorter


def recorder_options(options):
    """Takes out those that a loop gives to its recorder, and leaves those of `watch`."""
    return {
        name: options.pop(name) for name in ("histogram_freq", "on_finding", "stop_on") if name in options
    }


def sees_layers(framework):
    """An Optax optimizer does not see the forward pass."""
    return not framework.__name__.endswith("optax")
