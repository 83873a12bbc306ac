"""Graphs, pictures and embeddings from the callback, on each backend."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerview as lv
from tb_layerview.keras import LayerView, log_graph
from tests.media.reading import embeddings, images, op_graph, summaries

pytestmark = pytest.mark.slow

WORDS = ["<pad>", "café", "日本語", "b"]


def edges(directory, tag):
    return {name: list(node.input) for name, node in op_graph(directory, tag).items()}


def text_model():
    inner = keras.Sequential([layers.Embedding(4, 3, name="words")], name="inner")
    x = keras.Input((2,), dtype="int32", name="x")
    summed = layers.Add(name="sum")([inner(x), layers.Embedding(9, 3, name="positions")(x)])
    model = keras.Model(x, layers.Dense(1, name="out")(summed))
    model.compile("sgd", "mse")
    return model


def fit(model, *callbacks, epochs=1):
    model.fit(np.array([[0, 1], [2, 3]]), np.ones((2, 2, 1)), epochs=epochs, verbose=0, callbacks=callbacks)


def test_the_callback_writes_the_graph_the_pictures_and_the_embeddings(tmp_path):
    (tmp_path / "words.tsv").write_bytes("\r\n".join(WORDS).encode("utf-16"))
    model = text_model()
    options = {"write_images": True, "embeddings_freq": 2, "embeddings_metadata": "words.tsv"}
    fit(model, LayerView(tmp_path, kinds="weights", **options), epochs=3)

    assert edges(tmp_path / "train", "keras") == {
        "x": [],
        "inner/words": ["x"],
        "positions": ["x"],
        "sum": ["inner/words", "positions"],
        "out": ["sum"],
    }
    table = keras.ops.convert_to_numpy(model.get_layer("inner").layers[0].embeddings)
    (picture,) = images(tmp_path / "train", "inner/words/embeddings/image", step=3)
    clear = np.abs(table) > 0.005
    np.testing.assert_array_equal((picture[..., 0] > picture[..., 2])[clear], (table > 0)[clear])
    found = {entry.tensor_name: (entry, labels) for entry, labels in embeddings(tmp_path)}
    whens = ("(step 1)", "(step 3)", " (latest: step 3)")
    assert set(found) == {f"{path} {when}" for path in ("inner/words", "positions") for when in whens}
    entry, labels = found["inner/words (step 3)"]
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "projector" / entry.tensor_path, np.float32), table)
    assert labels.splitlines() == WORDS and not found["positions (step 3)"][1]
    assert list(lv.read_runs(tmp_path)) == ["."]


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"wrods": "words.tsv"}, "names 'wrods'; the Embedding layers are: 'inner/words', 'positions'"),
        ({"positions": "words.tsv"}, "'positions'.*4 lines for 9 vectors"),
        ("absent.tsv", "is not at .*absent.tsv"),
        (["words.tsv"], "must be a file's path"),
    ],
)
def test_labels_that_do_not_fit_raise_before_training(tmp_path, metadata, message):
    (tmp_path / "words.tsv").write_text("\n".join(WORDS), "utf-8")
    model = text_model()
    with pytest.raises(lv.LayerViewError, match=message):
        fit(model, LayerView(tmp_path, embeddings_freq=1, embeddings_metadata=metadata))
    assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 0


@pytest.mark.any_backend
def test_pictures_keep_out_of_the_directory_that_a_stock_callback_writes(tmp_path):
    stock = keras.callbacks.TensorBoard(str(tmp_path))
    fit(text_model(), LayerView(tmp_path, kinds="weights", write_images=True), stock)
    assert len(list((tmp_path / "train").iterdir())) == 1
    assert "out/kernel/image" in summaries(tmp_path / "train (layerview)")
    assert list(lv.read_runs(tmp_path)) == ["."]


def test_wrapped_subclassed_and_nested_models_have_graphs_without_being_run(tmp_path):
    class Tête(keras.Model):
        def __init__(self, inner):
            super().__init__(name="trainer")
            self.inner, self.head = inner, layers.Dense(1, name="a:b")

        def call(self, x):
            raise AssertionError("The model must not run.")

    a, b, x = (keras.Input((2,), name=name) for name in "abx")
    shared = layers.Dense(2, name="shared")
    pair = keras.Model([a, b], [shared(a), shared(b)], name="pair")
    first, second = pair([x, x * 2.0])
    outer = keras.Model(x, layers.Subtract(name="less")([second, first]), name="outer")
    with lv.Recorder(tmp_path):
        log_graph(Tête(outer))
        log_graph(keras.Sequential([layers.Dense(1, name="one"), layers.ReLU(name="two")]), name="unbuilt")
    graph = edges(tmp_path / "train", "trainer")
    later, earlier = graph["outer/less"]
    assert {later, earlier} == {"outer/pair/shared", "outer/pair/shared (2)"}
    assert graph[earlier] == graph[graph[later][0]] == ["outer/x"]
    assert graph["a_b"] == []
    assert edges(tmp_path / "train", "unbuilt") == {"one": [], "two": ["one"]}


def test_a_quantized_embedding_is_written_at_its_true_scale(tmp_path):
    model = text_model()
    layer = model.get_layer("positions")
    table = keras.ops.convert_to_numpy(layer.embeddings)
    layer.quantize("int8")
    fit(model, LayerView(tmp_path, histogram_freq=0, embeddings_freq=1))
    (entry,) = (entry for entry, _ in embeddings(tmp_path) if entry.tensor_name.startswith("positions"))
    np.testing.assert_allclose(np.loadtxt(tmp_path / "projector" / entry.tensor_path), table, atol=1e-3)
