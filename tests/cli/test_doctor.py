"""`tb-layerview doctor` against real virtual environments, made of links to this one's packages."""

import shutil
import struct
import sys
import sysconfig
import venv
from pathlib import Path

import google_crc32c
import pytest

import tb_layerview as lv
from tb_layerview._cli import installation
from tb_layerview._cli.main import main
from tb_layerview._events import records
from tb_layerview._measuring import kernel
from tests import files

pytestmark = pytest.mark.slow


def register(site, name, version, entry_points=""):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(entry_points)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """Makes an environment and puts it alone on PATH."""

    def make(plugin=lv.__version__, tensorboard="2.22.0", without=()):
        home = tmp_path / "other env"
        venv.create(home, symlinks=True)
        site = next(home.glob("lib/*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.suffix not in (".dist-info", ".pth") and entry.name not in (*without, "tb_layerview"):
                (site / entry.name).symlink_to(entry)
        register(site, "tensorboard", tensorboard)
        if plugin:
            (site / "tb_layerview").symlink_to(Path(lv.__file__).parent)
            points = "[tensorboard_plugins]\nlayerview = tb_layerview.plugin:LayerViewLoader\n"
            register(site, "tb_layerview", plugin, points)
        script = home / "bin" / "tensorboard"
        script.write_text(f"#!/bin/sh\n'''exec' \"{home}/bin/python\" \"$0\" \"$@\"\n' '''\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(script.parent))
        monkeypatch.delenv("PYTHONPATH", raising=False)
        return home

    return make


@pytest.fixture(scope="module")
def this_installation():
    return installation.inspect(Path(sys.executable).with_name("tensorboard"))


@pytest.fixture
def installed(this_installation, monkeypatch):
    """This environment, asked only once."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    monkeypatch.setattr(installation, "inspect", lambda _: this_installation)


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        return main(["doctor", *map(str, arguments)]), capsys.readouterr().out

    return run


@pytest.fixture
def event_file(tmp_path):
    with lv.Recorder(tmp_path / "run\x1b[2J") as rec:
        rec.log_scalars({"loss": 1.0})
    return files.event_file(tmp_path)


def test_a_sound_installation_and_log_have_no_problem(doctor, installed, tmp_path, event_file):
    status, text = doctor(tmp_path)
    assert (status, text.splitlines()[-1]) == (0, "No problems found.")
    assert r"1 run with data: run\x1b[2J" in text


def test_the_run_of_a_tuners_trial_has_no_problem(doctor, installed, tmp_path):
    with lv.Recorder(tmp_path, config={"trial": 3}) as rec:
        rec.log_scalars({"loss": 1.0})
    status, text = doctor(tmp_path)
    assert (status, text.splitlines()[-1]) == (0, "No problems found.")


def test_it_says_what_takes_the_histograms_and_numpy_is_no_problem(doctor, installed, monkeypatch):
    assert "by the compiled kernel" in doctor()[1]
    monkeypatch.setattr(kernel, "FAILURE", "it is not built")
    status, text = doctor()
    assert status == 0
    assert "by NumPy, which is slower. The kernel is not in use: it is not built." in text


def test_a_plugin_in_another_environment_than_tensorboard_is_found_out(doctor, environment):
    home = environment(plugin=None)
    status, text = doctor()
    assert (status, text.count("PROBLEM")) == (1, 1)
    assert "not registered in the environment" in text
    assert f"'{home}/bin/python' -m pip install {Path(lv.__file__).parents[1].as_uri()}" in text


def test_versions_that_do_not_match_are_named(doctor, environment):
    environment(plugin="0.0.1", tensorboard="2.9.1")
    status, text = doctor()
    assert (status, text.count("PROBLEM")) == (1, 2)
    assert "TensorBoard 2.9.1; the tab needs 2." in text
    assert f"tb-layerview 0.0.1, and this is {lv.__version__}" in text


def test_a_plugin_that_cannot_be_imported_is_explained(doctor, environment):
    environment(without=["google_crc32c"])
    status, text = doctor()
    assert status == 1
    assert "No module named 'google_crc32c'" in text


def test_no_tensorboard_and_one_whose_python_is_gone_are_problems(doctor, environment, monkeypatch, tmp_path):
    (environment() / "bin" / "python").unlink()
    assert "cannot be found or run" in doctor()[1]
    monkeypatch.setenv("PATH", str(tmp_path))
    status, text = doctor()
    assert status == 1
    assert "no `tensorboard` on PATH" in text


def test_remote_storage_beside_tensorflow_is_explained(doctor, installed):
    with lv.Recorder("memory://doctor/run") as rec:
        rec.log_scalars({"loss": 1.0})
    status, text = doctor("memory://doctor")
    assert (status, text.count("PROBLEM")) == (1, 1)
    assert "needs tensorflow-io to read memory://" in text


def flip(file):
    data = bytearray(file.read_bytes())
    data[-10] ^= 1  # In the last record, which holds no data.
    file.write_bytes(data)


def add_newer_record(file):
    body = struct.pack("<H", 99)
    record = records.Record("future", struct.pack("<I", google_crc32c.value(body)) + body)
    file.write_bytes(file.read_bytes() + records.Pager().frame(record))


def leave_an_empty_run(file):
    shutil.rmtree(file.parent)
    lv.Recorder(file.parents[2]).close()


FAULTS = {
    "does not exist": lambda file: shutil.rmtree(file.parents[3]),
    "it has no event files": lambda file: [each.unlink() for each in file.parents[2].rglob("*tfevents*")],
    "holds scalars, histograms or draws yet": leave_an_empty_run,
    "is damaged at byte": flip,
    "is not an event file": lambda file: file.with_name("tfevents.html").write_text("<html>" * 9),
    "format version 99": add_newer_record,
    "for an event file": lambda file: (file.parents[2] / "tfevents").mkdir(),
}


@pytest.mark.parametrize("explanation", FAULTS)
def test_a_fault_of_the_logdir_is_explained(doctor, installed, tmp_path, event_file, explanation):
    FAULTS[explanation](event_file)
    status, text = doctor(tmp_path)
    assert (status, text.count("PROBLEM")) == (1, 1)
    assert explanation in text


def test_the_torn_tail_that_a_kill_leaves_is_mentioned_and_is_no_problem(
    doctor, installed, tmp_path, event_file
):
    event_file.write_bytes(event_file.read_bytes()[:-3])
    status, text = doctor(tmp_path)
    assert status == 0
    assert "ends in the middle of a record" in text
