"""Secrets reach no new log, and those in a log of an earlier release reach nobody who reads it."""

import base64
import io
import re
import zlib

import pytest

import tb_layerview as lv
from tb_layerview._cli.main import main
from tb_layerview._core import run_labels
from tb_layerview._events import framing, metadata, payload, records
from tests.files import event_file
from tests.serving import eventually, tensorboard

URL = "https://me:sesame@host/data"
CONFIG = {"width": 8, "api_key": "sesame", "data": URL, "trial": "token=sesame"}


@pytest.fixture
def old_log(tmp_path):
    """Release 0.2 stored settings and notes as they came."""
    with lv.Recorder(tmp_path / "run") as rec:
        rec.log_scalars({"loss": 1.0}, step=1)
    headers = [
        (metadata.MANIFEST, {"config": CONFIG}),
        (metadata.MARKS, {"type": "note", "reason": f"Cannot read a batch (OSError: {URL})."}),
        (metadata.MARKS, {"type": "missing", "kind": "data", "reason": URL}),
        (metadata.MARKS, {"type": "gap", "step": 0, "last_step": 1, "reason": URL}),
    ]
    file, pager = event_file(tmp_path / "run"), records.Pager()
    own = [(metadata.stream_of(record.tag), record.data) for record in stored(file)]
    added = [(stream, payload.pack(header)) for stream, header in headers]
    frames = [pager.frame(records.Record(*each)) for each in (*own, *added)]
    label = records.frame_label(metadata.TRIAL_TAG, CONFIG["trial"])
    file.write_bytes(b"".join([records.frame_file_version(), label, *frames]))
    return tmp_path


def stored(file):
    found = (records.parse(frame.data) for frame in framing.scan(io.BytesIO(file.read_bytes())))
    return [record for record in found if record and not metadata.is_label(record.tag)]


def test_neither_a_setting_nor_a_note_stores_a_secret(tmp_path):
    with lv.Recorder(tmp_path, config=CONFIG) as rec, pytest.warns(lv.LayerViewWarning) as warned:
        rec._session.notes.warn(f"Cannot fetch {URL}.")
    headers = repr([payload.unpack(record.data).header for record in stored(event_file(tmp_path))])
    assert "Cannot fetch https://[removed]@host/data." in headers and "'width': 8" in headers
    assert "sesame" not in headers + str(warned[0].message)
    assert b"sesame" not in event_file(tmp_path).read_bytes()


def test_the_reader_and_a_notebook_show_an_old_log_without_its_secrets(old_log):
    run = lv.read_run(old_log / "run")
    assert (run.config["width"], run.config["api_key"]) == (8, "[removed]")
    assert [note.reason.count("https://[removed]@host/data") for note in run.notes] == [1, 1, 1]
    assert "sesame" not in run._repr_html_()


@pytest.mark.parametrize("flags", [[], ["--all"], ["--json"]])
def test_no_report_of_an_old_log_holds_its_secrets(old_log, capsys, flags):
    assert main(["report", str(old_log), "--html", str(old_log / "page.html"), *flags]) == 0
    page, printed = (old_log / "page.html").read_text(), capsys.readouterr().out
    answers = zlib.decompress(base64.b64decode(re.search(r'id="answers">([^<]*)', page)[1]))
    assert "[removed]" in printed and b"[removed]" in answers
    assert "sesame" not in printed + page and b"sesame" not in answers


@pytest.mark.slow
def test_no_route_serves_an_old_logs_secrets(old_log):
    with tensorboard(old_log) as board:
        eventually(lambda: len(board.get("layers", run="run")["notes"]) == 3)
        for route in ("layers", "_tab/runs", "_tab/layout", "_tab/marks", "_tab/results"):
            reply = board.fetch(f"data/plugin/layerview/{route}", run="run", q='[{"run": "run"}]')
            assert b"[removed]" in reply and b"sesame" not in reply


def test_a_run_is_not_labelled_with_the_credentials_in_its_url():
    assert run_labels.labels(["."], "s3://id:sesame@bucket", {}) == {".": "[removed]@bucket"}
