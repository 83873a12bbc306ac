import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_layerview._server import frames
from tb_layerview._server.frames import Frame
from tests.server.asking import unpack


def sent(frame, have=""):
    return unpack(frames.pack([frames.difference(frame, have)]))[0]


def frame_of(values, **meta):
    return Frame(meta, {"values": np.array(values, float), "names": [str(value) for value in values]})


def test_a_grown_frame_sends_only_its_new_rows():
    answer = sent(frame_of([1, 2, 3, 4, 5], a=1), sent(frame_of([1, 2, 3], a=1))["token"])
    assert (answer["kept"], answer["columns"]["names"], "meta" in answer) == (3, ["4", "5"], False)


def test_a_last_bucket_that_changed_is_sent_again():
    answer = sent(frame_of([1, 2, 9, 4]), sent(frame_of([1, 2, 3]))["token"])
    assert (answer["kept"], answer["columns"]["values"].tolist()) == (2, [9, 4])


def test_an_unchanged_frame_sends_only_its_token():
    token = sent(frame_of([1, 2], a=1))["token"]
    assert sent(frame_of([1, 2], a=1), token) == {"token": token}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=6), st.lists(st.integers(0, 2), max_size=6))
def test_the_kept_rows_and_the_sent_ones_always_make_the_new_frame(old, new):
    answer = sent(frame_of(new, version=2), sent(frame_of(old, version=1))["token"])
    assert old[: answer["kept"]] + answer["columns"]["values"].tolist() == new
    assert answer["meta"] == {"version": 2}


def test_a_token_that_makes_no_sense_gets_the_whole_frame():
    for token in ("x", "1.2.3", "1.-2.3.4", "1.99.3.4", "9" * 5000 + ".1.1.1"):
        assert sent(frame_of([1, 2]), token)["columns"]["names"] == ["1", "2"]


def test_values_that_json_lacks_become_strings():
    value = {"a": np.array([[1, np.nan], [np.inf, -np.inf]]), "b": np.float32("nan"), "c": (np.int64(2),)}
    assert frames.plain(value) == {"a": [[1, "NaN"], ["Infinity", "-Infinity"]], "b": "NaN", "c": [2]}
