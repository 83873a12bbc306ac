"""Every case, in two halves that share no model. Thresholds are fixed on `TUNING` alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from torch.nn import functional

from benchmarks.calibration import data, faults, keras_runs, networks, sampler_runs, torch_runs
from benchmarks.calibration.keras_runs import Fit
from benchmarks.calibration.sampler_runs import Sampler
from benchmarks.calibration.torch_runs import Adversarial, Supervised, optimizer, warm_cosine


@dataclass(frozen=True)
class Case:
    name: str
    train: Callable
    """Takes a log_dir, a seed and a number of steps."""
    rule: str | None = None
    """What the first finding should be; None for a healthy run."""
    path: str | None = None
    """Its layer; None where the fault is in no one layer, and any is accepted."""


def _planted(base, fault, **changes):
    return replace(base, plant=fault, **changes)


def _faint(factor, loss):
    return lambda outputs, targets: loss(outputs, targets) * factor


_mlp = Supervised(networks.mlp, optimizer("Adam", 3e-3))
_mlp_sgd = replace(_mlp, optimizer=optimizer("SGD", 0.05, momentum=0.9))
_residual = Supervised(networks.residual, optimizer("SGD", 0.05, momentum=0.9, weight_decay=1e-4))
_lstm = Supervised(networks.Recurrent, optimizer("RMSprop", 3e-3), data.sequences)
_autoencoder = Supervised(
    networks.autoencoder, optimizer("Adam", 3e-3), data.digit_images, functional.mse_loss
)
_tanh_mlp = replace(_mlp, network=partial(networks.mlp, 3, nn.Tanh))

# fmt: off
TUNING = [
    Case("MLP, Adam", _mlp),
    Case("MLP, Adam, eight times as long", replace(_mlp, length=8)),
    Case("MLP, Adam at 0.01", replace(_mlp, optimizer=optimizer("Adam", 1e-2))),
    Case("MLP, SGD, warm-up and decay", replace(_mlp_sgd, rate=warm_cosine)),
    Case("MLP, float16 with loss scaling", replace(_mlp, float16=True)),
    Case("tanh MLP, Adagrad", replace(_tanh_mlp, optimizer=optimizer("Adagrad", 0.03))),
    Case("residual from zero, SGD", _residual),
    Case("LSTM, RMSprop", _lstm),
    Case("autoencoder, Adam", _autoencoder),
    Case("LoRA fine-tuning, AdamW", Supervised(torch_runs.lora_mlp, optimizer("AdamW", 3e-3))),
    Case("Keras MLP with norm and dropout, RMSprop", Fit(keras_runs.mlp, "RMSprop", 2e-3)),
    Case("Gaussian, HMC", Sampler(sampler_runs.gaussian, 6, 0.25)),

    Case("MLP, log of a negative", _planted(_mlp, faults.log_of_negative("dense_2", 123)),
         "non-finite", "dense_2"),
    Case("residual, root of zero", _planted(_residual, faults.root_of_zero("block_2.dense", 77)),
         "non-finite", "block_2/dense"),
    Case("residual, SGD at 3", replace(_residual, optimizer=optimizer("SGD", 3.0, momentum=0.9)),
         "exploding-gradient"),
    Case("deep MLP, weights 12 times too large",
         _planted(_mlp, faults.scaled_weights(12), network=partial(networks.mlp, 7)), "exploding-gradient"),
    Case("MLP, nine sigmoid layers", replace(_mlp_sgd, network=partial(networks.mlp, 9, nn.Sigmoid)),
         "vanishing-gradient", "dense_1"),
    Case("MLP, bias set to -30", _planted(_mlp, faults.negative_bias("dense_2", 105)), "dead-units", "act_2"),
    Case("Keras MLP, bias starts at -10", Fit(partial(keras_runs.mlp, -10.0), "RMSprop", 2e-3),
         "dead-units", "dense_2"),
    Case("tanh MLP, one layer 60 times too large", _planted(_tanh_mlp, faults.scaled_weights(60, "dense_2")),
         "saturated-units", "act_2"),
    Case("autoencoder, code detached", _planted(_autoencoder, faults.detached("encoder")),
         "not-learning", "encoder"),
    Case("LSTM, left out of the optimizer", _planted(_lstm, faults.left_out("rnn")), "not-learning", "rnn"),
    Case("MLP, Adam at 0.5", replace(_mlp, optimizer=optimizer("Adam", 0.5)), "update-too-large"),
    Case("LSTM, RMSprop at 1e-7", replace(_lstm, optimizer=optimizer("RMSprop", 1e-7)), "update-too-small"),
    Case("autoencoder, float16 without loss scaling",
         replace(_autoencoder, float16=True, loss_scaling=False, loss=_faint(3e-3, functional.mse_loss)),
         "float16-range"),
    Case("MLP, one batch mislabelled", _planted(_mlp, faults.spoiled(lambda x, y: (x, 9 - y), 157)),
         "loss-spike"),
    Case("MLP, few noisy examples", replace(_mlp, data=data.few_noisy_digits, length=2), "overfitting"),
    Case("two peaks, HMC", Sampler(sampler_runs.two_peaks, 3, 0.25), "not-mixing"),
    Case("Gaussian, short random walk", Sampler(sampler_runs.gaussian, 2, 0.45, 0), "low-ess"),
    Case("funnel, HMC", Sampler(sampler_runs.funnel, 5, 0.5), "divergences"),
]
# fmt: on

_cnn = Supervised(networks.cnn, optimizer("Adam", 2e-3))
_transformer = Supervised(networks.Transformer, optimizer("AdamW", 3e-3), data.sequences, rate=warm_cosine)
_gru = Supervised(partial(networks.Recurrent, nn.GRU), optimizer("Adam", 5e-3), data.sequences)
_regressor = Supervised(
    networks.regressor, optimizer("SGD", 0.02, momentum=0.9), data.curves, functional.mse_loss
)
_relu_regressor = replace(_regressor, network=partial(networks.regressor, 3, nn.ReLU))

# fmt: off
HELD_OUT = [
    Case("CNN, Adam", _cnn),
    Case("CNN, Nesterov SGD", replace(_cnn, optimizer=optimizer("SGD", 0.03, momentum=0.9, nesterov=True))),
    Case("CNN, Adam, six times as long", replace(_cnn, length=6)),
    Case("CNN, frozen base", replace(_cnn, network=torch_runs.frozen_cnn)),
    Case("transformer, AdamW, warm-up and decay", _transformer),
    Case("transformer, SGD", replace(_transformer, optimizer=optimizer("SGD", 0.05, momentum=0.9))),
    Case("GRU, Adam", _gru),
    Case("tanh regressor, SGD", _regressor),
    Case("ReLU regressor, float16 with loss scaling", replace(_relu_regressor, float16=True)),
    Case("GAN, two Adams", Adversarial()),
    Case("Keras attention, mixed float16, Adam", Fit(keras_runs.attention, "Adam", 3e-3, "mixed_float16")),
    Case("Bayesian regression, HMC", Sampler(sampler_runs.regression, 4, 0.025)),

    Case("transformer, log of a negative",
         _planted(_transformer, faults.log_of_negative("block_2.value", 88)),
         "non-finite", "block_2/value"),
    Case("CNN, root of zero", _planted(_cnn, faults.root_of_zero("conv_2", 141)), "non-finite", "conv_2"),
    Case("ReLU regressor, SGD at 1", replace(_relu_regressor, optimizer=optimizer("SGD", 1.0, momentum=0.9)),
         "exploding-gradient"),
    Case("ReLU RNN, weights 8 times too large",
         _planted(_gru, faults.scaled_weights(8, "rnn"),
                  network=partial(networks.Recurrent, nn.RNN, nonlinearity="relu")), "exploding-gradient"),
    Case("regressor, ten sigmoid layers",
         replace(_regressor, network=partial(networks.regressor, 10, nn.Sigmoid)),
         "vanishing-gradient", "dense_1"),
    Case("CNN, a layer's output times 1e-7", _planted(_cnn, faults.scaled_output("dense", 1e-7)),
         "vanishing-gradient", "dense"),
    Case("CNN, bias set to -30", _planted(_cnn, faults.negative_bias("conv_1", 64)), "dead-units", "act_1"),
    Case("GAN, bias set to -30", Adversarial(faults.negative_bias("generator.dense_2", 95)),
         "dead-units", "generator/act_2"),
    Case("tanh regressor, inputs times 100", _planted(_regressor, faults.spoiled(lambda x, y: (100 * x, y))),
         "saturated-units", "act_1"),
    Case("transformer, one MLP detached", _planted(_transformer, faults.detached("block_1.mlp")),
         "not-learning", "block_1/mlp"),
    Case("CNN, a layer left out of the optimizer", _planted(_cnn, faults.left_out("conv_2")),
         "not-learning", "conv_2"),
    Case("Keras attention, stop_gradient", Fit(partial(keras_runs.attention, cut=True), "Adam", 3e-3),
         "not-learning", "block/attention"),
    Case("CNN, Adam at 1", replace(_cnn, optimizer=optimizer("Adam", 1.0)), "update-too-large"),
    Case("GRU, RMSprop at 0.3", replace(_gru, optimizer=optimizer("RMSprop", 0.3)), "update-too-large"),
    Case("CNN, SGD at 1e-6", replace(_cnn, optimizer=optimizer("SGD", 1e-6)), "update-too-small"),
    Case("ReLU regressor, float16 without loss scaling",
         replace(_relu_regressor, optimizer=optimizer("Adam", 3e-3), float16=True, loss_scaling=False,
                 loss=_faint(2e-5, functional.mse_loss)), "float16-range"),
    Case("regressor, one batch's targets times 10",
         _planted(_regressor, faults.spoiled(lambda x, y: (x, 10 * y), 133)), "loss-spike"),
    Case("CNN, few noisy examples", replace(_cnn, data=data.few_noisy_digits, length=2), "overfitting"),
    Case("regression with an unidentified sign, HMC",
         Sampler(partial(sampler_runs.regression, squared=True), 4, 0.02), "not-mixing"),
    Case("Bayesian regression, short random walk", Sampler(sampler_runs.regression, 4, 0.05, 0), "low-ess"),
    Case("centred eight schools, HMC", Sampler(sampler_runs.schools, 10, 0.3), "divergences"),
]
# fmt: on

HALVES = {"tuning": TUNING, "held-out": HELD_OUT}
