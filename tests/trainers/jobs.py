"""Small jobs for both trainers."""

import lightning
import torch
import transformers
from torch import nn

from tests.contract.with_lightning import QUIET

LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [f"{'Very ' * (i % 5)}{word} film number {i}." for i, word in enumerate(["dull", "fine"] * 10)]


def rows_for(name, labels=None):
    """Sequences of several lengths, which are their own labels unless `labels` is given."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [dict(tokenizer(text)) for text in TEXTS]
    rows = [{**row, "labels": labels(i) if labels else row["input_ids"]} for i, row in enumerate(rows)]
    collator = transformers.DataCollatorWithPadding if labels else transformers.DataCollatorForSeq2Seq
    return {"train_dataset": rows, "data_collator": collator(tokenizer)}


def llama_with_lora():
    """The first three blocks of the pretrained model."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(
        LLAMA, dtype=torch.float32, use_cache=False, num_hidden_layers=3
    )
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))


def tiny_bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    return transformers.BertForSequenceClassification(config)


def tiny_rows(count=20):
    ids = torch.randint(1, 50, (count, 6), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": int(row[0] % 2)} for row in ids]


def hugging_face(directory, model, callbacks, parts=None, cls=transformers.Trainer, **arguments):
    defaults = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = transformers.Seq2SeqTrainingArguments(str(directory / "output"), **defaults | arguments)
    return cls(model, args, callbacks=callbacks, **{"train_dataset": tiny_rows(), **(parts or {})})


def logged(trainer, name):
    """What the Trainer itself has logged, by step."""
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def points(run, name, **where):
    found = run.scalars(name, **where)
    assert len(set(found.steps.tolist())) == len(found)
    return dict(zip(found.steps.tolist(), found.values.tolist(), strict=True))


class Classifier(lightning.LightningModule):
    def __init__(self, width=8, rate=0.1, api_key="sesame"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 2))
        self.losses = []

    def forward(self, x):
        return self.body(x)

    def score(self, batch):
        logits = self(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]), (logits.argmax(1) == batch[1]).float().mean()

    def training_step(self, batch):
        loss, accuracy = self.score(batch)
        self.losses.append(loss.item())
        self.log("train_acc", accuracy, on_step=True, on_epoch=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.gradient = self.body[0].weight.grad.norm().item()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_dict(dict(zip(("val_loss", "val_acc"), self.score(batch), strict=True)), sync_dist=True)

    def test_step(self, batch):
        self.log("test/acc", self.score(batch)[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate, 0.9)


def loader(count=20):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()), 4)


def lightning_trainer(directory, callbacks, cls=lightning.Trainer, **arguments):
    defaults = {**QUIET, "accelerator": "cpu", "max_epochs": 2, "logger": False, "log_every_n_steps": 1}
    return cls(default_root_dir=directory / "output", callbacks=callbacks, **defaults | arguments)


def assert_same_weights(model, twin):
    expected = twin.state_dict()
    assert [name for name, x in model.state_dict().items() if not torch.equal(x, expected[name])] == []
