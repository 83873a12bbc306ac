"""Pretrained models end with the weights of an unwatched twin, with every gradient right and no warning."""

import contextlib
import math

import peft
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images

import tb_layerview as lv
from tb_layerview._core.marks import NonFinite
from tests.torch.loops import marks_in

pytestmark = pytest.mark.slow

TEXTS = [
    "A quiet film that earns its ending.",
    "Dull.",
    "I would not watch it again, though the music is fine.",
]


def tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def distilbert():
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model.train(), {**tokens(name), "labels": torch.tensor([1, 0, 0])}


def t5():
    name = "google-t5/t5-small"
    batch = tokens(name)
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train(), {
        **batch,
        "labels": batch["input_ids"],
    }


def llama_with_lora():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
    batch = tokens(name)
    return model.train(), {**batch, "labels": batch["input_ids"]}


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    photos = torch.stack([torch.tensor(photo[::6, ::6]) for photo in load_sample_images().images])
    return model.train(), {
        "pixel_values": photos.permute(0, 3, 1, 2) / 64 - 2,
        "labels": torch.tensor([663, 985]),
    }


def train(make, log_dir):
    """Returns the final weights, and the second step's gradients, as the optimizer gets them, by path."""
    torch.manual_seed(0)
    model, batch = make()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 1e-3, 0.9)
    with lv.Recorder(log_dir, "2 steps") if log_dir else contextlib.nullcontext():
        if log_dir:
            lv.torch.watch(model, optimizer)
        for step in (1, 2, 3):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            if make is t5:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if step == 2:
                held = {name: w.grad.double() for name, w in model.named_parameters() if w.grad is not None}
                gradients = {
                    n.replace(".", "/"): (g.numel(), g.min(), g.max(), g.norm()) for n, g in held.items()
                }
            optimizer.step()
            optimizer.zero_grad()
            lv.log_scalars({"loss": loss})
    return model.state_dict(), gradients


@pytest.mark.parametrize("make", [distilbert, t5, llama_with_lora, resnet])
def test_watching_changes_nothing_and_records_every_gradient(tmp_path, make):
    (weights, _), (expected, gradients) = train(make, tmp_path), train(make, None)
    assert [name for name in expected if not torch.equal(weights[name], expected[name])] == []

    run = lv.read_run(tmp_path)
    assert set(run.histogram_paths(kind="gradients")) == set(gradients)
    for path, truth in gradients.items():
        found = run.histograms(path, kind="gradients")
        figures = [found.count[0], found.min[0], found.max[0], found.l2[0]]
        assert figures == pytest.approx(list(map(float, truth)), rel=1e-4), path
    total = math.hypot(*(norm for *_, norm in gradients.values()))
    assert run.scalars("gradient_norm").values[1] == pytest.approx(total, rel=1e-4)
    assert len(run.histogram_paths(kind="activations")) > 50
    assert run.notes == []


def test_a_nan_in_a_padded_batch_is_traced_to_its_operation_and_line(tmp_path):
    model, batch = distilbert()
    layer = model.distilbert.transformer.layer[3].ffn
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with lv.Recorder(tmp_path, None):
        lv.torch.watch(model, optimizer)
        for step in (1, 2):
            if step == 2:
                layer.lin2.register_forward_hook(lambda module, inputs, output: output.sqrt())
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    (mark,) = marks_in(tmp_path, NonFinite)
    assert (mark.step, mark.phase, mark.operation) == (2, "forward", "sqrt")
    assert mark.path == "distilbert/transformer/layer/3/ffn/lin2"
    assert mark.source.startswith("test_pretrained.py:")
