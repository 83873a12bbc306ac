import csv

import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._cli.main import main


def export(logdir, *flags):
    assert main(["export", str(logdir), "--out", str(logdir / "out.csv"), *flags]) == 0
    with open(logdir / "out.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def logdir(tmp_path):
    for name in ("a", "b"):
        with lv.Recorder(tmp_path / name) as recorder:
            for step, value in enumerate([-0.1, np.nan, -np.inf], 1):
                recorder.log_scalars({"loss": value}, step=step)
            recorder.log_epoch({"loss": 1 / 3}, step=3, split="validation")
            recorder.log_tensors({"dense": {"kernel": np.arange(101.0), "gone": np.full(2, np.nan)}}, step=3)
    return tmp_path


def test_scalars_are_a_row_a_point_and_read_back_exactly(logdir):
    rows = export(logdir)
    assert [row["run"] for row in rows] == ["a"] * 4 + ["b"] * 4
    assert [rows[3][name] for name in ("split", "view", "name", "step")] == [
        "validation",
        "epoch",
        "loss",
        "3",
    ]
    np.testing.assert_array_equal([float(row["value"]) for row in rows[:4]], [-0.1, np.nan, -np.inf, 1 / 3])


def test_histograms_are_a_row_a_tensor_and_step(logdir):
    rows = {row["path"]: row for row in export(logdir, "--what", "histograms", "--run", "b")}
    kernel, gone = rows["dense/kernel"], rows["dense/gone"]
    assert [kernel[name] for name in ("run", "kind", "step", "count", "zeros")] == [
        "b",
        "weights",
        "3",
        "101",
        "1",
    ]
    assert [float(kernel[name]) for name in ("max", "mean", "p25")] == pytest.approx([100, 50, 25], abs=0.2)
    assert (gone["nonfinite"], gone["mean"]) == ("2", "")


def test_no_name_becomes_a_formula_and_others_stay_as_typed(tmp_path):
    formulas, plain = ["=SUM(1)", "+1", "-x", "@a", "\tb", " =c"], ['a, "b"\nc', "名<b>", "a=b"]
    with lv.Recorder(tmp_path / "=run") as recorder:
        recorder.log_scalars(dict.fromkeys(formulas + plain, 1.0), step=1, split="@split")
    rows = export(tmp_path)
    assert [row["name"] for row in rows] == [f"'{name}" for name in formulas] + plain
    assert (rows[0]["run"], rows[0]["split"]) == ("'=run", "'@split")


def test_an_unknown_run_offers_the_known_ones_and_keeps_the_old_file(logdir, capsys):
    out = logdir / "out.csv"
    out.write_text("old")
    assert main(["export", str(logdir), "--out", str(out), "--run", "aa"]) == 2
    assert "Nearest: 'a'" in capsys.readouterr().err
    assert out.read_text() == "old"


def test_a_file_that_cannot_be_written_is_named(logdir, capsys):
    assert main(["export", str(logdir), "--out", str(logdir / "no" / "out.csv")]) == 2
    assert "out.csv" in capsys.readouterr().err
