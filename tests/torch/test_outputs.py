"""The names of a module's outputs, and the positions that a mask hides."""

import pytest
import torch
from torch import nn

from tb_layerview._runs.run import log_of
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
    assert_describes(run.histograms("head", kind="activations"), 1, logits)
    assert_describes(run.histograms("head/features", kind="activations"), 1, 2 * x)
    assert log_of(run).node_at["head"].label == "logits"
    assert log_of(run).aliases == {}


class Stage(nn.Linear):
    def __init__(self, reads, writes):
        super().__init__(4, 4)
        self.reads, self.writes = reads, writes

    def forward(self, features):
        features[self.writes] = super().forward(features[self.reads])
        return features


@pytest.mark.parametrize("compiled", [False, True])
def test_of_a_dictionary_that_is_passed_along_a_module_shows_what_it_added_or_changed(read, compiled):
    model = nn.Sequential(Stage("x", "hidden"), Stage("hidden", "hidden"), Stage("hidden", "scores"))
    mask, x = torch.ones(3, 5).tril(1).long(), torch.randn(3, 5, 4)
    features = {"input_ids": 1000 * mask, "attention_mask": mask, "x": x}
    first = nn.Linear.forward(model[0], x)
    second = nn.Linear.forward(model[1], first)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    step_of(model, lambda: call(features)["scores"].sum())
    run = read()
    assert run.histogram_paths(kind="activations") == ["0", "1", "2"]
    assert_describes(run.histograms("0", kind="activations"), 1, first[mask.bool()])
    assert_describes(run.histograms("1", kind="activations"), 1, second[mask.bool()])
    assert {path for path in run.histogram_paths(kind="data") if "inputs" in path} == {
        f"inputs/{name}" for name in ("input_ids", "attention_mask", "x")
    }


@pytest.mark.parametrize("cached", [False, True])
def test_a_sentence_model_has_the_activations_of_its_tokens_under_a_cached_loss_too(read, cached):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    del model[0].auto_model.encoder.layer[1:]
    loss = losses.CachedMultipleNegativesRankingLoss if cached else losses.MultipleNegativesRankingLoss
    columns = [model.preprocess(texts) for texts in (TEXTS, TEXTS[::-1])]
    count = sum(int(column["attention_mask"].sum()) for column in columns)
    step_of(model, lambda: loss(model, **({"mini_batch_size": 2} if cached else {}))(columns, None))
    run = read()
    assert run.histograms("0/model/encoder/layer/0", kind="activations").count.tolist() == [384 * count]
    assert run.histograms("2", kind="activations").l2 == pytest.approx([(2 * len(TEXTS)) ** 0.5], 1e-3)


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
