import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import tb_layerview as lv
from tb_layerview._core.kinds import KINDS
from tests.server import logs

pytestmark = pytest.mark.slow

LAYER = logs.layer_paths()[0]


def test_the_four_kinds_lie_side_by_side_with_exact_statistics_on_hover(show, logdir):
    tab = show("base", scope=LAYER)
    boxes = [tab.chart(kind, LAYER).bounding_box() for kind in KINDS[:4]]
    assert len({box["y"] for box in boxes}) == 1 and boxes == sorted(boxes, key=lambda box: box["x"])

    expected = lv.read_run(logdir / "base").histograms(f"{LAYER}/kernel", kind="gradients")
    chart = tab.chart("gradients", LAYER)
    rows = tab.table(chart)
    assert [float(row["q50"]) for row in rows] == expected.quantiles([0.5])[:, 0].tolist()
    for column, values in (("count", expected.count), ("highest", expected.max)):
        assert [float(row[column]) for row in rows] == values.tolist()
    assert f"{expected.max[-1]:.6g}" in tab.tip(chart, 0.99, 0.5)


def test_the_histogram_is_of_the_cursors_step_with_the_first_behind_it(show, logdir):
    tab = show("base", scope=LAYER, step=83).press("Histogram")
    rows = tab.table(tab.chart("weights", LAYER))
    assert {row["step"] for row in rows} == {"0", "80"}
    counts = lv.read_run(logdir / "base").histograms(f"{LAYER}/kernel").bins(10)[1]
    assert [int(row["count"]) for row in rows if row["step"] == "80"] == counts.tolist()

    for button in ("Log magnitude", "Ridgelines"):
        rows = tab.press(button).table(tab.chart("weights", LAYER))
        assert sum(int(row["count"]) for row in rows if row["step"] == "0") == logs.WIDTH**2
        assert max(float(row["log2_abs_high"]) for row in rows) <= 1
    assert len({row["step"] for row in rows}) > 8


def test_an_outlier_neither_flattens_the_bell_nor_leaves_the_picture(show):
    tab = show("base", scope="embed", draw="histogram")
    x, y = np.transpose(tab.pixels(tab.chart("weights", "embed"), "series-0"))
    assert np.ptp(x[y < 0.5]) > 0.15
    assert x.max() > 0.9 and not np.any((x > 0.85) & (x < 0.9))
    expect(tab.find('[data-layer="embed"]')).to_contain_text("Embedding · nf4 · 4,000 params · frozen")


def test_a_chart_enlarges_and_saves_as_png(show):
    tab = show("base", scope=LAYER)
    small = tab.chart("updates", LAYER)
    small.get_by_role("button", name="Enlarge").click()
    image = Image.open(io.BytesIO(tab.settle().save(tab.find("dialog figure"), "PNG")))
    assert image.width > 3 * small.bounding_box()["width"] and len(image.getcolors(2**16)) > 20
    tab.page.keyboard.press("Escape")
    expect(tab.find("dialog")).to_have_count(0)


def test_names_stay_text_and_a_missing_kind_gives_its_reason(show):
    tab = show("odd")
    expect(tab.find('[role="treeitem"] .name')).to_have_text(logs.ODD_NAME)
    expect(tab.find("section[data-layer] h3")).to_have_text(logs.ODD_NAME)
    assert {row["name"] for row in tab.table(tab.chart("batch"))} == {f"'={logs.ODD_NAME}"}
    assert tab.pixels(tab.chart("batch"), "nonfinite")
    expect(tab.chart("weights", logs.ODD_NAME)).to_contain_text("This tensor is empty")
    tab.role("combobox", "Statistic").select_option("gradient_rms")
    for part in (tab.chart("overview"), tab.find(".sections")):
        expect(part).to_contain_text("the step bypasses the optimizer")


def test_superseded_snapshots_come_grey_on_request(show):
    tab = show("resumed")
    assert len(tab.pixels(tab.chart("weights", "dense"), "superseded")) < 10

    tab.press("Superseded")

    grey = tab.pixels(tab.chart("weights", "dense"), "superseded")
    assert len(grey) > 100
    assert min(x for x, _ in grey) > logs.RESUME / 150
