"""Runs a job under Lightning's Trainer."""

import contextlib

import lightning
import torch

from tb_layerview.lightning import LayerView
from tests.contract import torch_meddling, with_watch
from tests.contract.job import DEVICE

KERNEL, MEDDLING = "weight", torch_meddling.MEDDLING
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Module(with_watch.Model, lightning.LightningModule):
    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.trainer.callbacks[0].optimizer


class Meddler(lightning.Callback):
    def __init__(self, job, optimizer):
        self.job, self.optimizer = job, optimizer

    def on_train_batch_end(self, trainer, module, *unused):
        if optimizer := torch_meddling.meddle(self.job, trainer.global_step + 1, module):
            self.optimizer = optimizer
            trainer.strategy.setup_optimizers(trainer)


class ScalingAlone(lightning.pytorch.plugins.MixedPrecision):
    def autocast_context_manager(self):
        return contextlib.nullcontext()


def train(job, log_dir=None):
    """Returns the final weights by path. Without a `log_dir` the run is not watched."""
    model, optimizer = with_watch.build(job, Module)
    scaler = torch.amp.GradScaler(DEVICE, job.loss_scale) if job.loss_scale else None
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        max_epochs=1,
        logger=False,
        plugins=scaler and ScalingAlone("16-mixed", DEVICE, scaler),
        callbacks=[Meddler(job, optimizer), *([LayerView(log_dir, **job.options)] if log_dir else [])],
        **QUIET,
    )
    batches = torch.utils.data.TensorDataset(torch.tensor(job.x), torch.tensor(job.y))
    trainer.fit(model, torch.utils.data.DataLoader(batches, None))
    return with_watch.weights_of(model)
