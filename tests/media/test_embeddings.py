import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tb_layerview as lv
from tb_layerview._media.label_files import read_labels
from tests.media.reading import embeddings, summaries

VECTORS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
WORDS = ["café", "naïve, very", 'say "hi"', "007"]
TABLE = {"word": WORDS, "count": ["1", "2", "3", "4"]}


def test_vectors_are_exact_and_each_label_stays_one_line(tmp_path):
    with lv.Recorder(tmp_path) as recorder:
        recorder.log_embeddings(
            "語/../x", VECTORS, labels=["a\tb", "c\r\nd\u2028", "", "  ", "日本語"], step=3
        )
    ((entry, labels),) = embeddings(tmp_path)
    assert entry.tensor_name == "語/../x (step 3)"
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "projector" / entry.tensor_path, np.float32), VECTORS)
    assert labels.splitlines() == ["a\\tb", "c\\r\\nd\\u2028", "(empty)", "␣␣", "日本語"]


def test_only_several_columns_get_a_header(tmp_path):
    with lv.Recorder(tmp_path) as recorder:
        recorder.log_embeddings("one", VECTORS[:2], {"class": np.array([7, 8])})
        recorder.log_embeddings("two", VECTORS[:2], {"class": [b"x", b"y"], "p": np.float32([0.1, 2])})
    assert [labels for _, labels in embeddings(tmp_path)] == ["class\tp\nx\t0.1\ny\t2.0\n", "7\n8\n"]


def test_thumbnails_fill_a_square_by_rows(tmp_path):
    thumbnails = np.arange(1, 5, dtype=np.uint8)[:, None, None] * np.ones((4, 6, 6), np.uint8)
    with lv.Recorder(tmp_path) as recorder:
        recorder.log_embeddings("e", VECTORS[:4], images=thumbnails)
    ((entry, _),) = embeddings(tmp_path)
    sprite = np.asarray(Image.open(tmp_path / "projector" / entry.sprite.image_path))
    assert list(entry.sprite.single_image_dim) == [6, 6]
    assert sprite[::6, ::6, 0].tolist() == [[1, 2], [3, 4]]


def test_a_resumed_run_keeps_its_earlier_embeddings(tmp_path):
    for step, split in ((1, "train"), (2, "test")):
        with lv.Recorder(tmp_path, resume="always") as recorder:
            recorder.log_embeddings("e", VECTORS, step=step, split=split)
    assert [entry.tensor_name for entry, _ in embeddings(tmp_path)] == ["e (test, step 2)", "e (step 1)"]
    assert list(lv.read_runs(tmp_path)) == ["."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VECTORS[0],), r"'e' has shape \(3,\)"),
        ((VECTORS, ["a"]), "'e' has 5 vectors and 1 labels"),
        ((VECTORS, {"a": range(5), "b": range(4)}), "4 labels in 'b'"),
        ((VECTORS, "abcde"), "labels of 'e' are a str"),
        ((VECTORS, np.zeros((5, 2))), "2 entries a point"),
        ((VECTORS, None, np.zeros((2, 8, 8, 3))), "5 vectors and 2 images"),
    ],
)
def test_a_mismatch_raises_with_the_name_and_the_counts(tmp_path, arguments, message):
    with lv.Recorder(tmp_path) as recorder, pytest.raises(lv.LayerViewError, match=message):
        recorder.log_embeddings("e", *arguments)


def test_non_finite_vectors_are_left_out_with_one_warning_and_a_note(tmp_path):
    with lv.Recorder(tmp_path) as recorder, pytest.warns(lv.LayerViewWarning, match="NaN or Inf") as caught:
        for step in range(3):
            recorder.log_embeddings("e", VECTORS * (np.nan if step else 1), step=step)
    assert len(caught) == len(embeddings(tmp_path)) == len(lv.read_run(tmp_path).notes) == 1


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_label_file_reads_the_same_in_any_encoding_and_line_ending(encoding, newline):
    for ending in ("", newline, newline * 3):
        labels = read_labels((newline.join(WORDS) + ending).encode(encoding), 4, "f")
        assert labels.columns == {"label": WORDS}
        assert bool(labels.doubt) == (encoding in ("cp1252", "utf-16-le", "utf-16-be"))


@pytest.mark.parametrize(
    "text",
    [
        'word\tcount\ncafé\t1\nnaïve, very\t2\nsay "hi"\t3\n007\t4\n',
        'word\tcount\t\ncafé\t1\t\n"naïve, very"\t2\t\n"say ""hi"""\t3\t\n007\t4\t\n\t\t\n',
        'word,count\ncafé,1\n"naïve, very",2\n"say ""hi""",3\n007,4',
        'word;count\ncafé;1\nnaïve, very;2\n  \n"say ""hi""";3\n007;4\n',
        'sep=;\nword;count\ncafé;1\nnaïve, very;2\n\n"say ""hi""";3\n007;4\n',
    ],
)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(text):
    assert read_labels(text.encode(), 4, "f").columns == TABLE


@pytest.mark.parametrize(
    "words", [["", "[UNK]", "a"], ['"', "a", '"'], ["a", " ", ""], ["a,b", "c,d", "e,f"], ["a\0", "b", "cd"]]
)
def test_a_vocabulary_keeps_its_blank_and_odd_tokens(words):
    assert read_labels("".join(f"{word}\n" for word in words).encode(), 3, "f").columns == {"label": words}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\n", "f has 2 lines for 3 vectors"),
        (b"", "f has 0 lines"),
        (b"a\t1\nb\t2\nc\t3\n", "no header line"),
        (b"a\nb\tc\nd\n", "Line 2 of f has 2 columns"),
        (b"a\nb\n\x81", "f is not text in UTF-8"),
        ("café\nnaïve label\n".encode("cp1252"), "2 lines for 3 vectors.*read as Windows-1252"),
        (b"a\nb\nc\nd\ne\n", "f has 5 lines"),
        (b"<pad>\n\na\nb\nc\nd\n", "f has 6 lines"),
        (b"word\tn\na\t1\nb\t2\nc\t3\nd\t4\n", "f has 5 lines"),
        (b"Word list\nword\tn\na\t1\nb\t2\nc\t3\nd\t4\n", "Line 2 of f has 2 columns"),
    ],
)
def test_a_label_file_that_does_not_fit_is_refused_with_the_cause(data, message):
    with pytest.raises(lv.LayerViewError, match=message):
        read_labels(data, 3, "f")


@pytest.mark.parametrize("delimiter", "\t;,")
@pytest.mark.parametrize(
    "title", ["Words\n", "Word list\nMay 2024\n\n", "\nWords<>\n<>\n", "sep=<>\nWords\n \n"]
)
def test_a_title_above_the_header_is_left_out_with_a_note(title, delimiter):
    text = f"{title}word<>count\ncafé<>1\nthe<>2\n\n".replace("<>", delimiter)
    labels = read_labels(text.encode(), 2, "f")
    assert labels.columns == {"word": ["café", "the"], "count": ["1", "2"]}
    assert "taken as a title" in labels.doubt


def test_a_title_over_a_single_column_is_set_off_by_a_blank_line():
    assert read_labels(b"Word list\n\nword\na\nb\n", 2, "f").columns == {"word": ["a", "b"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_vocabulary_of_symbols_and_many_scripts_is_not_taken_for_binary_data(encoding):
    words = [*"!#$%&()*+€£©éèàß", "[UNK]", "##é", "▁the", "ĠÃ©", "âĢĻ", "日本語", "мир", "😀"]
    assert read_labels("\n".join(words).encode(encoding), len(words), "f").columns == {"label": words}


def test_a_header_over_a_single_column_is_dropped_and_the_assumption_stated():
    labels = read_labels(b"word\na\nb\n", 2, "f")
    assert list(labels.columns.values()) == [["a", "b"]] and "taken as a header" in labels.doubt


@pytest.mark.slow
def test_keras_media_need_no_tensorflow(tmp_path):
    script = """
import sys; sys.modules["tensorflow"] = None
import keras, numpy as np, tb_layerview as lv
model = keras.Sequential([keras.layers.Embedding(4, 3, name="words")])
model.compile("sgd", "mse")
callback = lv.keras.LayerView(sys.argv[1], kinds="weights", write_images=True, embeddings_freq=1)
model.fit(np.arange(4), np.ones((4, 3)), callbacks=[callback], verbose=0)
"""
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
    assert {"keras", "words/embeddings/image"} <= set(summaries(tmp_path / "train"))
    assert [entry.tensor_name for entry, _ in embeddings(tmp_path)] == ["words (step 1)"]
