"""The names of a module's outputs, and the positions that a mask hides."""

import pytest
import torch
from torch import nn

from tb_layerview.torch import watch
from tests.torch.loops import assert_describes, sgd
from tests.torch.test_pretrained import TEXTS, distilbert, t5, tokens

pytestmark = pytest.mark.slow


def step_of(model, forward, paths=()):
    """Makes one watched step, and returns the outputs of the modules at `paths`."""
    optimizer, outputs = sgd(model), {}
    for path in paths:
        module = model.get_submodule(path.replace("/", "."))
        module.register_forward_hook(lambda _, inputs, output, path=path: outputs.update({path: output}))
    watch(model, optimizer)
    forward().backward()
    optimizer.step()
    return outputs


class Head(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(1), "logits": logits, "features": 2 * x}


@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_have_their_names_and_a_loss_is_none(read, compiled):
    model, x = (
        nn.ModuleDict({"head": Head(4, 3), "criterion": nn.MSELoss(reduction="none")}),
        torch.randn(5, 4),
    )
    logits = model["head"](x)["logits"]

    def forward():
        return model["criterion"](model["head"](x)["loss"], x[:, 0]).mean()

    step_of(model, torch.compile(forward, backend="aot_eager") if compiled else forward)
    run = read()
    assert run.histogram_paths(kind="activations") == ["head", "head/features"]
    for names, tensor in {("", "/logits", "/output_1"): logits, ("/features", "/output_2"): 2 * x}.items():
        for name in names:
            assert_describes(run.histograms(f"head{name}", kind="activations"), 1, tensor)


def test_padding_is_left_out(read):
    model, batch = distilbert()
    inner = "distilbert/transformer/layer/2/ffn/lin1"
    outputs = step_of(model, lambda: model(**batch).loss, [inner, "classifier"])
    run, visible = read(), batch["attention_mask"].bool()
    assert not visible.all()
    assert_describes(run.histograms(inner, kind="activations"), 1, outputs[inner][visible])
    assert_describes(run.histograms("classifier", kind="activations"), 1, outputs["classifier"])


def test_an_encoder_and_its_decoder_each_have_their_own_mask(read):
    model, batch = t5()
    rows = torch.arange(len(TEXTS)).roll(1)
    other = tokens("google-t5/t5-small")["attention_mask"][rows]
    masks = {
        "encoder/block/1/layer/0/SelfAttention/q": batch["attention_mask"],
        "decoder/block/1/layer/1/EncDecAttention/k": batch["attention_mask"],
        "decoder/block/1/layer/1/EncDecAttention/q": other,
        "lm_head": other,
    }
    outputs = step_of(model, lambda: model(**batch, decoder_attention_mask=other).loss, masks)
    run = read()
    for path, mask in masks.items():
        assert_describes(run.histograms(path, kind="activations"), 1, outputs[path][mask.bool()])


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_own_padding_mask_marks_what_is_hidden(read, batch_first):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    x, hidden = torch.randn(3, 3, 8), torch.ones(3, 3, dtype=bool).triu(1)
    outputs = step_of(model, lambda: model(x, src_key_padding_mask=hidden).square().mean(), ["linear1"])
    visible = ~hidden if batch_first else ~hidden.T
    assert_describes(read().histograms("linear1", kind="activations"), 1, outputs["linear1"][visible])
