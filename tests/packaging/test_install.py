"""Installed outside the checkout, with no ML framework, the tab works."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tb_layerview as lv
from tests.browsing import chromium
from tests.serving import eventually, tensorboard

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SOURCES = ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", "tb_layerview", "demo")

RECORD = """
import numpy, tb_layerview as lv
with lv.Recorder("run") as recorder:
    recorder.log_tensors({"w": numpy.arange(1e5)})
"""


def run(*command, cwd=None):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The package as a wheel, an sdist and a git URL. The wheel is built from the sdist."""
    source = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        else:
            shutil.copy(ROOT / name, source)
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "commit",
        "-qm",
        "Test",
        cwd=source,
    )
    run(sys.executable, "-m", "build", cwd=source)
    (wheel,), (sdist,) = (source / "dist").glob("*.whl"), (source / "dist").glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, forms):
    """The scripts of an environment that has the package's required dependencies and no more."""
    home = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", home)
    directory = home / ("Scripts" if os.name == "nt" else "bin")
    run(directory / "pip", "install", "-q", "--no-compile", forms["wheel"])
    installed = {line.split("==")[0] for line in run(directory / "pip", "freeze").lower().split()}
    assert not installed & {"tensorflow", "keras", "torch", "jax"}
    return directory


def test_the_wheel_has_the_stable_abi_and_ships_the_kernel_the_tab_and_the_demos(forms):
    names = set(zipfile.ZipFile(forms["wheel"]).namelist())

    assert "-cp310-abi3-" in forms["wheel"].name
    assert "tb_layerview/_measuring/_kernel.abi3.so" in names
    static = [path for path in (ROOT / "tb_layerview" / "static").rglob("*") if path.is_file()]
    assert {path.relative_to(ROOT).as_posix() for path in static} <= names
    assert {f"tb_layerview/_demo/{path.name}" for path in (ROOT / "demo").glob("*.py")} <= names
    assert all(name.startswith("tb_layerview") for name in names)


# The wheel is built from the sdist, and the next test installs the sdist itself.
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_tab_works_without_a_framework(tmp_path, forms, scripts, form):
    run(scripts / "pip", "install", "-q", "--no-compile", "--no-deps", "--force-reinstall", forms[form])
    with lv.Recorder(tmp_path / "run") as recorder:
        recorder.log_tensors({"dense": {"kernel": np.arange(100.0)}})

    with tensorboard(tmp_path, command=[scripts / "tensorboard"]) as board, chromium() as browser:
        eventually(lambda: board.get("histograms", run="run", path="dense"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(board.url)
        tab = page.frame_locator("iframe[src*=layerview]")
        chart = tab.locator('section[data-layer="dense"] figure[data-chart="weights"][aria-busy="false"]')
        chart.wait_for(timeout=90_000)
        assert chart.count() == 1


@pytest.mark.parametrize(
    ("compiler", "method"), [("no-such-compiler", "NumPy"), ("gcc", "the compiled kernel")]
)
def test_it_installs_and_records_with_or_without_a_compiler(
    tmp_path, monkeypatch, forms, scripts, compiler, method
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("PATH", f"{scripts}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(
        scripts / "pip",
        "install",
        "-q",
        "--no-compile",
        "--no-cache-dir",
        "--no-deps",
        "--force-reinstall",
        forms["sdist"],
    )
    run(scripts / "python", "-c", RECORD, cwd=tmp_path)

    assert lv.read_run(tmp_path / "run").histograms("w").max.tolist() == [99_999]
    said = run(scripts / "tb-layerview", "doctor", cwd=tmp_path)
    assert f"Histograms are taken by {method}" in said
    assert (f"--no-cache-dir {forms['sdist'].as_uri()}" in said) == (method == "NumPy")


def test_without_a_framework_the_demo_says_what_to_install(tmp_path, scripts):
    result = subprocess.run([scripts / "tb-layerview", "demo"], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 2
    assert "pip install scikit-learn keras tensorflow" in result.stderr
