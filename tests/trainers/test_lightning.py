"""The records under Lightning, beside what it computes itself."""

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import transformers
from torch import nn

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._runs.run import log_of
from tb_layerview.lightning import LayerView
from tests.torch.loops import assert_describes
from tests.trainers import jobs
from tests.trainers.jobs import Classifier, lightning_trainer, loader, points

pytestmark = pytest.mark.slow


class Keeping(lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)


@pytest.mark.parametrize("has_logger", [True, False])
def test_all_that_is_logged_is_what_a_logger_gets(tmp_path, has_logger):
    def run_with(callbacks, logger):
        trainer, model = lightning_trainer(tmp_path, callbacks, logger=logger), Classifier()
        trainer.fit(model, loader(18), loader(10))
        trainer.test(model, loader(6), verbose=False)
        return model

    twin = run_with([], logger := Keeping())
    model = run_with([LayerView(tmp_path / "run")], has_logger and Keeping())
    jobs.assert_same_weights(model, twin)
    (run,) = lv.read_runs(tmp_path / "run").values()
    assert points(run, "loss") == pytest.approx(dict(enumerate(twin.losses, 1)))
    assert points(run, "acc") == pytest.approx(dict(enumerate(logger.values["train_acc_step"], 1)))
    epochs = {
        ("acc", "train"): "train_acc_epoch",
        ("loss", "validation"): "val_loss",
        ("acc", "validation"): "val_acc",
    }
    for (name, split), theirs in epochs.items():
        expected = dict(zip([5, 10], logger.values[theirs], strict=True))
        assert points(run, name, split=split, view="epoch") == pytest.approx(expected)
    assert points(run, "acc", split="test", view="epoch") == pytest.approx({10: logger.values["test/acc"][0]})
    assert points(run, "loss", view="epoch")[5] == pytest.approx(
        np.average(twin.losses[:5], weights=[2] * 4 + [1])
    )
    assert points(run, "train_acc") == points(run, "acc")
    assert [mark.step for mark in log_of(run).marks_of(marks.EpochEnd)] == [5, 10]
    assert (run.config["width"], run.config["rate"]) == (8, 0.1) and run.config["api_key"] == "[removed]"
    assert run.notes == []


class Pretrained(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name, n_layers=2).train()
        self.losses, self.norms = [], []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return {"loss": loss}

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_pretrained_model_with_accumulation_and_clipping(tmp_path, precision):
    name = "distilbert/distilbert-base-uncased"
    parts = jobs.rows_for(name, lambda i: i % 2)
    batches = [dict(parts["data_collator"](parts["train_dataset"][i : i + 2])) for i in range(0, 10, 2)]

    def trained(callbacks):
        options = {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.5,
            "precision": precision,
            "max_epochs": 1,
        }
        lightning_trainer(tmp_path, callbacks, **options).fit(
            model := Pretrained(name), torch.utils.data.DataLoader(batches, None)
        )
        return model

    model = trained([LayerView(tmp_path / "run", histogram_freq="100 steps")])
    jobs.assert_same_weights(model, trained([]))
    run = lv.read_run(tmp_path / "run")
    means = {i // 2 + 1: np.mean(model.losses[i : i + 2]) for i in (0, 2, 4)}
    assert points(run, "loss") == pytest.approx(means, 1e-5)
    assert run.scalars("unclipped_gradient_norm").values == pytest.approx(model.norms, 1e-3)
    assert run.scalars("gradient_norm").values == pytest.approx(np.minimum(model.norms, 0.5), 1e-3)
    assert_describes(run.histograms("model/classifier/weight"), 3, model.model.classifier.weight)
    assert run.histograms("model/classifier", kind="activations").steps.tolist() == [3]
    assert run.notes == []


@pytest.mark.parametrize("own_directory", [True, False])
def test_a_checkpoint_continues_its_run(tmp_path, own_directory):
    def fit(epochs, **resume):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "saved", "{epoch}", save_top_k=-1)
        callbacks = [LayerView(tmp_path / "run" if own_directory else None), saving]
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path / "logs")
        trainer = lightning_trainer(
            tmp_path, callbacks, max_epochs=epochs, enable_checkpointing=True, logger=logger
        )
        trainer.fit(model := Classifier(), loader(), loader(10), **resume)
        return model.losses

    losses = fit(2)[:5] + fit(3, ckpt_path=tmp_path / "saved/epoch=0.ckpt")
    (run,) = lv.read_runs(tmp_path).values()
    assert points(run, "loss") == pytest.approx(dict(enumerate(losses, 1)))
    assert list(points(run, "loss", split="validation", view="epoch")) == [5, 10, 15]
    fit(1)
    assert len(lv.read_runs(tmp_path)) == 2


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator, self.critic = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), nn.Linear(6, 1)

    def training_step(self, batch):
        for optimizer, name, sign in zip(self.optimizers(), ("g_loss", "d_loss"), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := sign * self.critic(self.generator(batch[0])).mean())
                optimizer.step()
            self.log(name, loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.generator.parameters(), 0.1), torch.optim.SGD(
            self.critic.parameters(), 0.01
        )


def test_two_optimizers_by_hand_make_one_step_of_a_batch(tmp_path):
    callbacks = [LayerView(tmp_path / "run", histogram_freq="5 steps")]
    lightning_trainer(tmp_path, callbacks).fit(model := Adversaries(), loader())
    lightning_trainer(tmp_path, []).fit(twin := Adversaries(), loader())
    jobs.assert_same_weights(model, twin)
    run, steps = lv.read_run(tmp_path / "run"), list(range(1, 11))
    assert list(points(run, "g_loss")) == list(points(run, "d_loss")) == steps
    for path, weight, rate in [
        ("generator/0", model.generator[0].weight, 0.1),
        ("critic", model.critic.weight, 0.01),
    ]:
        assert_describes(run.histograms(f"{path}/weight"), 10, weight)
        gradients, updates = (
            run.histograms(f"{path}/weight", kind=kind) for kind in ("gradients", "updates")
        )
        assert gradients.steps.tolist() == [5, 10]
        assert updates.l2 == pytest.approx(rate * gradients.l2, 1e-3)
        rates = [
            points(run, n) for n in run.scalar_names() if n.startswith(path[:6]) and "learning_rate" in n
        ]
        assert rates == [pytest.approx(dict.fromkeys(steps, rate))]
    assert [layer.path for layer in run.layers if layer.trainable is False and layer.parameters] == []


def test_each_validation_loader_is_a_split(tmp_path):
    trainer = lightning_trainer(tmp_path, [LayerView(tmp_path / "run")], max_epochs=1, val_check_interval=2)
    trainer.fit(Classifier(), loader(), [loader(10), loader(7)])
    run = lv.read_run(tmp_path / "run")
    for i, split in enumerate(["validation", "validation_1"]):
        found = points(run, "loss", split=split, view="epoch")
        assert list(found) == [2, 4]
        assert found[4] == pytest.approx(trainer.callback_metrics[f"val_loss/dataloader_idx_{i}"].item())


def test_the_package_under_its_other_name(tmp_path):
    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(6, 1)

        def training_step(self, batch):
            return self.dense(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning_trainer(tmp_path, [LayerView(tmp_path / "run")], pytorch_lightning.Trainer).fit(
        Module(), loader()
    )
    assert list(points(lv.read_run(tmp_path / "run"), "loss")) == list(range(1, 11))


def test_an_epoch_ends_though_its_last_batch_makes_no_update(tmp_path):
    class ByHand(Classifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := super().training_step(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return loss

    model = ByHand()
    model.automatic_optimization = False
    lightning_trainer(tmp_path, [LayerView(tmp_path / "run")]).fit(model, loader())
    run = lv.read_run(tmp_path / "run")
    assert list(points(run, "loss", view="epoch")) == list(points(run, "acc", view="epoch")) == [2, 4]


def test_after_early_stopping_the_last_weights_are_not_the_averaged_ones(tmp_path):
    class Stopping(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop, self.weight = True, module.body[0].weight.clone()

    callbacks = [
        lightning.pytorch.callbacks.WeightAveraging(),
        LayerView(tmp_path / "run", histogram_freq="100 steps"),
        last := Stopping(),
    ]
    lightning_trainer(tmp_path, callbacks).fit(model := Classifier(), loader())
    assert not torch.equal(model.body[0].weight, last.weight)
    assert_describes(lv.read_run(tmp_path / "run").histograms("body/0/weight"), 5, last.weight)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_search_for_the_rate_makes_no_steps_of_the_run(tmp_path, epoch):
    class Finder(lightning.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == epoch:
                self.lr_find(trainer, module)

    callbacks = [Finder(num_training_steps=25, attr_name="rate"), LayerView(tmp_path / "run")]
    trainer = lightning_trainer(tmp_path, callbacks, max_epochs=3)
    trainer.fit(Classifier(), loader())
    (run,) = lv.read_runs(tmp_path / "run").values()
    for name in ("loss", "acc", "gradient_norm"):
        assert list(points(run, name)) == list(range(1, trainer.global_step + 1))


def test_a_callback_that_validates_another_model_leaves_the_first_ones_run_alone(tmp_path):
    callback = LayerView(tmp_path / "run")
    trainer = lightning_trainer(tmp_path, [callback], max_epochs=1)
    trainer.fit(first := Classifier(), loader())
    trainer.validate(first, loader(10), verbose=False)
    lightning_trainer(tmp_path, [callback]).validate(Classifier(4), loader(10), verbose=False)
    runs = lv.read_runs(tmp_path / "run").values()
    assert [len(run.scalars("loss", split="validation", view="epoch")) for run in runs] == [1, 1]
