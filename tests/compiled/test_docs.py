import re
import runpy
from pathlib import Path

import pytest

import tb_layerview as lv

pytestmark = pytest.mark.slow

SNIPPETS = [
    code
    for page in ("loops.md", "pytorch.md", "optax.md")
    for code in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.S
    )
    if 'Recorder("logs/' in code
]


@pytest.mark.parametrize("code", SNIPPETS, ids=lambda code: re.search(r"logs/(\w+)", code)[1])
def test_an_example_records_its_hundred_steps(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code)  # AutoGraph reads the source.
    runpy.run_path(str(tmp_path / "example.py"))
    (run,) = lv.read_runs("logs").values()
    assert run.scalars("loss").steps.tolist() == list(range(1, 101))
    assert {1, 2, 4, 64} <= set(run.histograms(run.histogram_paths()[0]).steps)
