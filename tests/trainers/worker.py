"""Both trainers in one job that torchrun starts. The first worker saves what they computed."""

import json
import sys
from pathlib import Path

import torch

import tb_layerview.lightning
import tb_layerview.transformers
from tests.trainers import jobs

directory = Path(sys.argv[1])
options = {"histogram_freq": "2 steps"}

callback = tb_layerview.transformers.LayerView(directory / "transformers", **options)
parts = {"train_dataset": jobs.tiny_rows(32), "eval_dataset": jobs.tiny_rows(8)}
trainer = jobs.hugging_face(
    directory,
    jobs.tiny_bert(),
    [callback],
    parts,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    ddp_backend="gloo",
)
trainer.train()

callback = tb_layerview.lightning.LayerView(directory / "lightning", **options)
other, model = jobs.lightning_trainer(directory, [callback], devices=2, strategy="ddp"), jobs.Classifier()
other.fit(model, jobs.loader(16), jobs.loader(8))

if torch.distributed.get_rank() == 0:
    results = {
        "history": trainer.state.log_history,
        "losses": model.losses,
        "val_loss": other.callback_metrics["val_loss"].item(),
        "gradient": model.gradient,
    }
    (directory / "results.json").write_text(json.dumps(results))
