"""The kinds of model and optimizer that users bring."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._runs.run import log_of
from tests.keras.models import (
    BACKEND,
    BATCH,
    RATE,
    Trainer,
    assert_snapshot,
    data,
    fit,
    mlp,
    sgd_by_hand,
    trainer,
)

pytestmark = pytest.mark.slow


def compiled(inputs, outputs, optimizer="sgd"):
    model = keras.Model(inputs, outputs)
    model.compile(optimizer, "mse")
    return model


def test_reused_names_get_distinct_paths_and_shared_layers_one(tmp_path):
    shared = layers.Dense(4, name="shared")
    blocks = [
        keras.Sequential([layers.Dense(4, name="dense"), shared], name=name)
        for name in ("a", "<b> =1 层")[: 1 + (BACKEND != "tensorflow")]
    ]
    blocks += [keras.Sequential([layers.Dense(4, name="dense"), shared], name="b")]
    x = inputs = keras.Input((4,))
    for block in blocks:
        x = block(x)

    run = fit(compiled(inputs, layers.Dense(1, name="dense")(x)), tmp_path)

    expected = [path for block in blocks for path in (block.name, f"{block.name}/dense")]
    assert [layer.path for layer in run.layers] == [*expected[:2], "a/shared", *expected[2:], "dense"]
    assert [path for path in run.histogram_paths() if "shared" in path] == [
        "a/shared/kernel",
        "a/shared/bias",
    ]
    assert run.histograms("a/shared", kind="activations").count[0] == len(blocks) * 8 * 4
    assert run.histograms("b/shared/kernel").l2[-1] == run.histograms("a/shared/kernel").l2[-1]


class Tied(layers.Layer):
    def __init__(self, source):
        super().__init__(name="tied")
        self.kernel = source.kernel

    def call(self, x):
        return ops.matmul(x, self.kernel), ops.argmax(x, axis=-1)


class Containers(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(4, name="same"), layers.Dense(4, name="same")]
        self.heads = {
            "norm": layers.BatchNormalization(name="norm"),
            "drop": layers.Dropout(0.1, name="drop"),
        }
        self.gain = self.add_weight(shape=(), initializer="ones", name="gain")

    def call(self, x, training=False):
        x = self.stack[1](self.stack[0](x))
        return (
            self.gain * self.heads["drop"](self.heads["norm"](x, training=training), training=training)[:, :1]
        )


def test_a_model_built_at_its_first_batch_is_found_whole_before_any_update(tmp_path):
    model = Containers()
    model.compile("sgd", "mse")

    run = fit(model, tmp_path)

    assert [layer.path for layer in run.layers] == ["same", "same (2)", "norm", "drop"]
    assert_snapshot(run, "gain", "weights", 0, [1.0])
    assert_snapshot(run, "norm/moving_mean", "weights", 0, np.zeros(4))
    assert run.histograms("same (2)/bias").l2[0] == 0
    assert len(run.histogram_paths()) == 9
    assert "norm/moving_mean" not in run.histogram_paths(kind="updates")


def test_a_tied_kernel_is_recorded_once_and_further_outputs_apart(tmp_path):
    inputs, source = keras.Input((4,)), layers.Dense(4, name="source")
    hidden = source(inputs)

    run = fit(compiled(inputs, Tied(source)(hidden)[0][:, :1]), tmp_path)

    assert run.histogram_paths(kind="gradients") == ["source/kernel", "source/bias"]
    assert run.histogram_paths(kind="activations") == ["source", "tied", "tied/output_1"]
    assert [layer.path for layer in run.layers] == ["source", "tied"]


def test_include_and_exclude_select_paths_and_kinds_select_kinds(tmp_path):
    run = fit(
        trainer(), tmp_path, include="net/*", exclude=["*/bias", "net/out"], kinds=("weights", "updates")
    )

    assert run.histogram_paths() == run.histogram_paths(kind="updates") == ["net/hidden/kernel"]
    assert run.histogram_paths(kind="gradients") == run.histogram_paths(kind="activations") == []
    assert "gradient_norm" not in run.scalar_names()


def test_frozen_lora_and_quantized_layers_are_shown_for_what_they_are(tmp_path):
    names = ("frozen", "lora", "quantized")
    model = keras.Sequential([keras.Input((4,)), *(layers.Dense(4, name=n) for n in names), layers.Dense(1)])
    model.layers[0].trainable = False
    model.layers[1].enable_lora(2)
    model.layers[2].quantize("int8")
    model.compile("sgd", "mse")

    run = fit(model, tmp_path)

    nodes = log_of(run).node_at
    assert [layer.trainable for layer in run.layers][:2] == [False, True]
    assert (nodes["lora/kernel"].trainable, nodes["lora/lora_kernel_a"].variety) == (False, "lora")
    assert (nodes["quantized/kernel"].type, nodes["quantized/kernel"].variety) == ("int8", "dequantized")
    first_gradients = run.histograms("lora/lora_kernel_a", kind="gradients").l2
    assert first_gradients[0] == 0 < first_gradients[1]
    assert not any(path.startswith("frozen") for path in run.histogram_paths(kind="gradients"))
    assert len(run.histograms("quantized", kind="activations").steps) == 6
    assert run.notes == []


def test_sparse_gradients_count_as_dense_and_masked_positions_are_left_out(tmp_path):
    tokens = np.random.default_rng(0).integers(1, 6, (8, 5))
    tokens[:, 3:] = 0
    inputs, embedding = (
        {"tokens": keras.Input((None,), dtype="int32")},
        layers.Embedding(50, 3, mask_zero=True, name="embed"),
    )
    model = compiled(
        inputs, layers.LSTM(1, name="lstm")(embedding(inputs["tokens"])), keras.optimizers.SGD(1.0)
    )
    before = embedding.get_weights()[0]

    run = fit(model, tmp_path, {"tokens": tokens}, np.ones((8, 1), "float32"))

    assert_snapshot(run, "embed/embeddings", "gradients", 1, before - embedding.get_weights()[0])
    assert_snapshot(run, "embed", "activations", 1, before[tokens[:, :3]])
    assert run.histogram_paths(kind="activations") == ["embed", "lstm"]
    assert [note.path for note in run.notes] == ["lstm/lstm_cell"]


class Loop(layers.Layer):
    def __init__(self):
        super().__init__(name="loop")
        self.inner = layers.Dense(4, name="inner")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return ops.cond(ops.max(x) < 1e9, lambda: self.inner(x), lambda: x)


def test_a_layer_inside_control_flow_is_recorded(tmp_path):
    inputs, loop = keras.Input((4,)), Loop()
    model = compiled(inputs, loop(inputs)[:, :1])
    kernel = loop.inner.get_weights()[0]

    run = fit(model, tmp_path)

    assert_snapshot(run, "loop/inner", "activations", 1, data()[0][:8] @ kernel)
    assert run.histograms("loop/inner/kernel", kind="gradients").l2.min() > 0


def test_a_weight_that_gets_no_gradient_is_absent_with_the_reason(tmp_path):
    class Partial(Trainer):
        def apply(self, gradients):
            super().apply([*gradients[:-1], None])

    with pytest.warns(UserWarning, match="Gradients do not exist"):
        run = fit(trainer(Partial), tmp_path)

    assert "net/out/bias" not in run.histogram_paths(kind="gradients")
    assert [note.path for note in run.notes] == ["net/out/bias"]


def test_two_optimizers_both_give_gradients_updates_and_rates(tmp_path):
    class Pair(Trainer):
        def apply(self, gradients):
            self.optimizer.apply(gradients[:2], self.trainable_weights[:2])
            self.second.apply(gradients[2:], self.trainable_weights[2:])

    model = trainer(Pair)
    model.second = keras.optimizers.SGD(RATE)
    model.second.build(model.trainable_weights[2:])
    truth = sgd_by_hand(model.get_weights(), *data())

    run = fit(model, tmp_path)

    for kind in ("gradients", "updates"):
        for path, expected in truth[4][kind].items():
            assert_snapshot(run, f"net/{path}", kind, 5, expected)
    assert {"learning_rate/optimizer", "learning_rate/second"} <= set(run.scalar_names())


def test_gradients_are_taken_before_clipping_and_updates_after(tmp_path):
    model = mlp(keras.optimizers.SGD(RATE, clipvalue=0.01))
    gradient = sgd_by_hand(model.get_weights(), *data())[0]["gradients"]["out/kernel"]

    run = fit(model, tmp_path)

    assert_snapshot(run, "out/kernel", "gradients", 1, gradient)
    assert_snapshot(run, "out/kernel", "updates", 1, -RATE * np.clip(gradient, -0.01, 0.01))


def test_under_accumulation_steps_count_batches_and_updates_fall_where_they_happen(tmp_path):
    model = mlp(keras.optimizers.SGD(RATE, gradient_accumulation_steps=3))
    still = sgd_by_hand(model.get_weights(), *data(), rate=0)

    run = fit(model, tmp_path, histogram_freq="2 steps")

    assert run.histograms("out/kernel", kind="gradients").steps.tolist() == [2, 4, 6]
    assert run.histograms("out/kernel", kind="updates").steps.tolist() == [3, 6]
    mean = np.mean([step["gradients"]["out/kernel"] for step in still[:3]], axis=0)
    assert_snapshot(run, "out/kernel", "updates", 3, -RATE * mean)


def test_loss_scaling_is_removed_and_a_skipped_step_is_marked_and_no_error(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = mlp(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), initial_scale=2.0**20))
    finally:
        keras.config.set_dtype_policy("float32")
    x, y = data(12)
    still = sgd_by_hand(model.get_weights(), x, y, rate=0)

    run = fit(model, tmp_path, x, y)

    skipped = [mark.step for mark in log_of(run).marks_of(marks.Skipped)]
    first = min(set(range(1, 13)) - set(skipped))
    assert first > 1
    assert skipped == [s for s, l2 in enumerate(run.statistic("update_ratio").values, 1) if l2 == 0]
    assert_snapshot(
        run, "out/kernel", "gradients", first, still[first - 1]["gradients"]["out/kernel"], tolerance=1e-2
    )
    assert run.notes == []
    assert run.config["precision"] == "mixed_float16"


def test_a_step_that_bypasses_the_optimizer_says_so_once_and_records_the_rest(tmp_path):
    class ByHand(Trainer):
        def apply(self, gradients):
            for weight, gradient in zip(self.trainable_weights, gradients, strict=True):
                weight.assign(weight - RATE * gradient)

    model = trainer(ByHand)
    truth = sgd_by_hand(model.get_weights(), *data())

    with pytest.warns(lv.LayerViewWarning, match="Gradients are not recorded.*optimizer") as caught:
        run = fit(model, tmp_path)

    assert sum(w.category is lv.LayerViewWarning for w in caught) == 1
    assert_snapshot(run, "net/out/kernel", "updates", 2, truth[1]["updates"]["out/kernel"])
    assert ["optimizer" in note.reason for note in run.notes] == [True]


def test_of_a_dictionary_that_layers_pass_along_each_has_what_it_changed_without_padding(tmp_path):
    class Step(layers.Layer):
        def __init__(self, inner, source, target, **arguments):
            super().__init__(**arguments)
            self.inner, self.source, self.target = inner, source, target

        def call(self, features):
            features[self.target] = self.inner(features[self.source])
            return features

    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = Step(layers.Embedding(9, 3), "ids", "tokens", name="embed")
            self.mix = Step(layers.Dense(5), "tokens", "tokens", name="mix")
            self.pool = Step(layers.GlobalAveragePooling1D(), "tokens", "sentence", name="pool")

        def call(self, features):
            return self.pool(self.mix(self.embed(features)))["sentence"]

    ids = np.random.default_rng(0).integers(1, 9, (BATCH, 6))
    features = {"ids": ids, "attention_mask": np.tile([1, 1, 1, 1, 0, 0], (BATCH, 1))}
    model = Encoder()
    model.compile(keras.optimizers.SGD(0.0), "mse")

    run = fit(model, tmp_path, features, np.ones((BATCH, 5), "float32"))

    table, kernel, _ = model.get_weights()
    assert_snapshot(run, "embed", "activations", 1, table[ids][:, :4])
    assert_snapshot(run, "mix", "activations", 1, (table[ids] @ kernel)[:, :4])
    assert_snapshot(run, "pool", "activations", 1, (table[ids] @ kernel).mean(1))
    assert len(run.histogram_paths(kind="activations")) == 6
