"""Runs a job under the Hugging Face Trainer."""

import tempfile

import torch
import transformers

from tb_layerview.transformers import LayerView
from tests.contract import torch_meddling, with_watch
from tests.contract.job import BATCH, DEVICE, FEATURES

KERNEL, MEDDLING = "weight", torch_meddling.MEDDLING


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **unused):
        return torch.nn.functional.mse_loss(model(inputs["x"]), inputs["y"])

    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Meddler(transformers.TrainerCallback):
    def __init__(self, job, trainer):
        self.job, self.trainer = job, trainer

    def on_step_end(self, args, state, control, model, **unused):
        if optimizer := torch_meddling.meddle(self.job, state.global_step + 1, model):
            self.trainer.optimizer = self.trainer.accelerator.prepare(optimizer)


def train(job, log_dir=None):
    """Returns the final weights by path. Without a `log_dir` the run is not watched."""
    model, optimizer = with_watch.build(job)
    rows = [{"x": x, "y": y} for x, y in zip(job.x.reshape(-1, FEATURES), job.y.reshape(-1, 1), strict=True)]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
        )
        callbacks = [LayerView(log_dir, **job.options)] if log_dir else []
        trainer = Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=callbacks
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Meddler(job, trainer))
        if job.loss_scale:  # `fp16=True` would need a GPU, and would round the job's values.
            trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, job.loss_scale)
        trainer.train()
    return with_watch.weights_of(model)
