"""Runs are shown under labels that tell them apart, and keep their names."""

import re

import optuna
import pytest
from playwright.sync_api import expect

import tb_layerview as lv
from tb_layerview._cli.main import main
from tb_layerview._core.tree import Node
from tb_layerview._events.manifest import Manifest
from tb_layerview._recorder import active
from tests.server.asking import wait_until_loaded
from tests.serving import eventually, tensorboard
from tests.tab.driving import Tab

pytestmark = pytest.mark.slow

LABELS = {".": "<b>sweep", ". (2)": "<b>sweep · trial 0", ". (3)": "<b>sweep · trial 1"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("labels") / "<b>sweep"

    def objective(trial=None):
        rate = trial.suggest_float("rate", 0.1, 0.2) if trial else 1.0
        with lv.Recorder(logdir, resume="never") as rec:
            rec.log_scalars({"loss": rate}, step=1)
        return rate

    objective()
    optuna.create_study().optimize(objective, 2)
    return logdir


def test_the_report_has_the_labels_and_takes_the_names(sweep, capsys, tmp_path):
    runs = lv.read_runs(sweep)
    assert list(runs) == [run.name for run in runs.values()] == list(LABELS)
    assert runs[". (3)"].config["rate"] == pytest.approx(runs[". (3)"].scalars("loss").values[0])
    assert main(["report", str(sweep)]) == 0
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Run ")]
    assert titles == [f"Run {label}, last step 1" for label in LABELS.values()]
    assert main(["export", str(sweep), "--run", ". (2)", "--out", str(tmp_path / "out.csv")]) == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith(". (2),")


def test_the_tab_has_them_as_text(sweep, page):
    with tensorboard(sweep) as board:
        eventually(lambda: dict(board.get("_tab/runs")["labels"]) == LABELS)
        tab = Tab.open(page, board, runs=[".", ". (3)"]).settle()
        expect(tab.find("body")).to_contain_text(LABELS[". (3)"])
        expect(tab.find("body")).not_to_contain_text(". (3)")


def test_a_run_that_is_still_empty_goes_by_its_label(tmp_path, page):
    lv.Recorder(tmp_path / "begun").close()
    with tensorboard(tmp_path / "begun") as board:
        eventually(lambda: dict(board.get("_tab/runs")["labels"]) == {".": "begun"})
        tab = Tab.open(page, board, runs=["."])
        expect(tab.find(".status")).to_have_text("begun has no metrics or layers yet.")


def test_a_caption_names_a_first_output_and_dates_a_figure_that_is_old(tmp_path, page):
    with lv.Recorder(tmp_path) as rec:
        # Earlier releases stored the name as an alias.
        active.current().writer.declare(
            Manifest(nodes=(Node("new", label="logits"),), aliases={"old/scores": "old"})
        )
        rec.log_tensors({"new": [1.0, 3.0], "old": [1.0, 5.0]}, kind="activations", step=10)
        rec.log_tensors({"new": [1.0, 7.0]}, kind="activations", step=19)
    with tensorboard(tmp_path) as board:
        wait_until_loaded(board, {".": 19})
        tab = Tab.open(page, board, runs=["."]).settle()
        expect(tab.find('section[data-layer="new"] figure')).to_contain_text(
            re.compile(r"logits.*std 3(?! at)")
        )
        expect(tab.find('section[data-layer="old"] figure')).to_contain_text(
            re.compile("scores.*std 2 at step 10")
        )
