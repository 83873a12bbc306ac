"""A damaged file costs the reader the records affected, with a note, and nothing else."""

import io
import shutil
import struct

import google_crc32c
import pytest
from tensorboard.compat.proto import summary_pb2

import tb_layerview as lv
from tb_layerview._events import framing, metadata, records, summaries
from tb_layerview._events.storage import locate
from tb_layerview._runs.catalog import Catalog
from tb_layerview._runs.file_source import FileSource
from tests.files import event_file

STEPS = 4


def contents(directory):
    """A set with an entry for each record's worth of data, and the notes."""
    run = lv.read_run(directory)
    found = {("config", *item) for item in run.config.items()}
    for name in run.scalar_names():
        found |= {
            ("scalar", *point)
            for point in zip(run.scalars(name).steps, run.scalars(name).values, strict=True)
        }
    for path in run.histogram_paths():
        h = run.histograms(path)
        found |= {("statistics", *row) for row in zip(h.steps, h.max, strict=True)}
        found |= {("bins", step, *h.bins(i)[0]) for i, step in enumerate(h.steps) if h.bins(i)[1].sum()}
    return found, [note.reason for note in run.notes]


class Log:
    def __init__(self, directory):
        with lv.Recorder(directory, config={"lr": 1}) as rec:
            for step in range(STEPS):
                rec.log_scalars({"loss": step / 3}, step=step)
                rec.log_tensors({"w": [step, 9.0]}, step=step)
                rec.flush()
        self.directory = directory
        self.file = event_file(directory)
        self.bytes = self.file.read_bytes()
        self.frames = list(framing.scan(io.BytesIO(self.bytes)))
        self.whole, notes = contents(directory)
        assert (len(self.whole), notes) == (1 + 3 * STEPS, [])

    def lost_with(self, data):
        """The kinds of data that are lost if the file holds `data`, and the notes."""
        self.file.write_bytes(data)
        found, notes = contents(self.directory)
        assert found <= self.whole
        return sorted(entry[0] for entry in self.whole - found), notes

    def rewritten(self, change):
        """The file with `change(record)` as each record's data, framed soundly. None drops it."""
        pager, parts = records.Pager(), [records.frame_file_version()]
        for record in filter(None, (records.parse(frame.data) for frame in self.frames)):
            data = change(record)
            framed = pager.frame(records.Record(metadata.stream_of(record.tag), data or b""))
            parts.append(framed if data else b"")
        return b"".join(parts)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def test_a_flipped_byte_anywhere_costs_only_its_record(log):
    costs = {"scalars": ["scalar"], "statistics": ["bins", "statistics"], "shard-0": ["bins"]}
    for frame in log.frames:
        record = records.parse(frame.data)
        end = frame.offset + len(frame.data)
        for position in [*range(frame.offset - 12, frame.offset), *range(frame.offset, end, 37), end + 3]:
            damaged = bytearray(log.bytes)
            damaged[position] ^= 1 << position % 8
            lost, notes = log.lost_with(damaged)
            assert lost == costs.get(record and metadata.stream_of(record.tag), [])
            assert any(log.file.name in note for note in notes)


def test_a_torn_tail_costs_only_the_last_record(log):
    for frame in log.frames[1:]:
        start = frame.offset - 12
        expected, _ = log.lost_with(log.bytes[:start])
        for kept in (1, 11, 12, 40, len(frame.data) + 15):
            lost, notes = log.lost_with(log.bytes[: start + kept])
            assert lost == expected
            assert any("ends in the middle of a record" in note for note in notes)


@pytest.mark.parametrize(
    "junk", [bytes(10_000), b"\xff" * 5_000, b"\0\0\0\0\1" * 2_000], ids=["zeros", "ones", "mixed"]
)
def test_junk_between_records_costs_nothing(log, junk):
    start = log.frames[7].offset - 12
    lost, notes = log.lost_with(log.bytes[:start] + junk + log.bytes[start:])
    assert lost == []
    assert notes == [f"{log.file.name} is damaged at byte {start:,}; {len(junk):,} bytes were skipped."]


def test_bytes_missing_from_a_record_do_not_cost_the_next(log):
    frame = next(f for f in log.frames if b"scalars/0" in f.data)
    assert log.lost_with(log.bytes[: frame.offset + 5] + log.bytes[frame.offset + 60 :])[0] == ["scalar"]


@pytest.mark.parametrize(("content", "note"), [(b"", "is empty"), (b"<html>" * 99, "is not an event file")])
def test_an_empty_or_foreign_file_costs_nothing(log, content, note):
    (log.file.parent / "events.out.tfevents.0").write_bytes(content)
    lost, notes = log.lost_with(log.bytes)
    assert lost == []
    assert [note in found for found in notes] == [True]


def test_a_record_of_a_newer_format_is_skipped_with_advice(log):
    def newer(record):
        if (record.tag, record.number) != ("scalars/0", 1):
            return record.data
        body = struct.pack("<H", metadata.FORMAT_VERSION + 1) + b"anything"
        return struct.pack("<I", google_crc32c.value(body)) + body

    lost, (note,) = log.lost_with(log.rewritten(newer))
    assert lost == ["scalar"]
    assert "format version 2" in note
    assert "upgrade tb-layerview" in note


def test_the_payloads_own_checksum_catches_what_the_framing_lets_through(log):
    data = log.rewritten(lambda r: r.data[:-1] + b"?" if (r.tag, r.number) == ("scalars/0", 2) else r.data)
    assert log.lost_with(data) == (["scalar"], ["Skipped 1 record of scalars: its checksum does not match."])


def test_bins_that_cannot_be_decoded_leave_a_note_once_they_were_wanted(log):
    log.file.write_bytes(log.rewritten(lambda r: r.data[:-1] + b"?" if r.tag == "shard-0/0" else r.data))
    catalog = Catalog(FileSource(locate(log.directory)))
    assert lv.Run(catalog.log(".")).histograms("w").bins(0)[1].size == 0
    (note,) = catalog.log(".").notes
    assert note.reason.startswith("Skipped 4 records of bins and quantiles")


def test_a_stock_scalar_of_the_wrong_shape_leaves_a_note(tmp_path):
    value = summary_pb2.Summary.Value(tag="pair", tensor={"dtype": "DT_FLOAT", "float_val": [1, 2]})
    value.metadata.plugin_data.plugin_name = "scalars"
    (tmp_path / "events.out.tfevents.1").write_bytes(summaries.frame_value(value, 1))
    assert "of 'pair' have the wrong shape" in lv.read_run(tmp_path).notes[0].reason


def test_a_resume_tells_of_a_damaged_origin_and_projector_list(tmp_path):
    def record(**options):
        with lv.Recorder(tmp_path, **options) as rec:
            rec.log_tensors({"w": [1.0]}, step=rec.step + 1)
            rec.log_embeddings("words", [[1.0, 2.0]], step=1)

    record()
    for file in (*tmp_path.rglob("origin-*"), *tmp_path.rglob("*.pbtxt")):
        file.write_bytes(b"junk")
    with pytest.warns(lv.LayerViewWarning) as warned:
        record(resume="always")
    said = " ".join(str(each.message) for each in warned)
    assert "drift is measured from the resume" in said and "earlier embeddings" in said


def test_a_hole_in_the_records_is_noticed(log):
    lost, (note,) = log.lost_with(
        log.rewritten(lambda r: None if (r.tag, r.number) == ("scalars/0", 1) else r.data)
    )
    assert lost == ["scalar"]
    assert "lacks 1 record of scalars" in note


def test_losing_every_manifest_is_noticed_and_spares_the_scalars(log):
    lost, (note,) = log.lost_with(log.rewritten(lambda r: None if r.tag == "manifest/0" else r.data))
    assert "scalar" not in lost
    assert "records that name them were lost" in note


def test_a_log_deleted_after_it_was_opened_keeps_its_statistics(log):
    run = lv.read_run(log.directory)
    shutil.rmtree(log.file.parent)
    assert run.histograms("w").max.tolist() == [9] * STEPS
    assert run.histograms("w").bins(0)[1].size == 0
