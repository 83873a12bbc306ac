"""The Layers tab on large logs, in a real TensorBoard and a real browser.

    python -m benchmarks.tab_scale [--quick] [--only wide|long|many|live] [--keep DIR]

Each timing has a TensorBoard of its own, and opens the page once that has read the files. The chart is our
whole overview, or the stock tab's first. The full size needs about 2 GB of disk and 4 GB of memory.
"""

import argparse
import contextlib
import itertools
import json
import logging
import tempfile
import time
import urllib.parse
from pathlib import Path

import numpy as np

import tb_layerview as lv
from benchmarks import tab_logs
from tests.browsing import chromium
from tests.server.asking import ask
from tests.serving import eventually, tensorboard
from tests.tab.driving import VIEWPORT, Tab

DRAWN = 'figure[data-chart="{}"][aria-busy="false"]'
PAUSE = 5
STOCK_CHART = "vz-histogram-timeseries .histogram path"

# Does one thing on each animation frame for two seconds, and returns the frames a second.
FRAME_RATE = """async (action) => {
  const canvas = document.querySelector("figure canvas");
  const slider = document.querySelector('[aria-label="Step"]');
  const { left, top } = canvas.getBoundingClientRect();
  const at = { clientX: left + 300, clientY: top + 40, ctrlKey: true };
  const actions = {
    scrolling: () => window.scrollBy(0, 30),
    zooming: (i) => canvas.dispatchEvent(new WheelEvent("wheel", { ...at, deltaY: i % 40 < 20 ? -20 : 20 })),
    "moving the cursor": (i) => {
      slider.value = (slider.max * (i % 100)) / 100;
      slider.dispatchEvent(new Event("input"));
    },
  };
  let frames = 0;
  const start = performance.now();
  while (performance.now() - start < 2000) {
    actions[action](frames++);
    await new Promise(requestAnimationFrame);
  }
  return (1000 * frames) / (performance.now() - start);
}"""


def report(what, value):
    print(f"{what:<74}{value}", flush=True)


@contextlib.contextmanager
def loaded(logdir, runs=1):
    """A TensorBoard that has read its logdir to the end, and the seconds that took."""
    start = time.perf_counter()
    with tensorboard(logdir, "--reload_interval=3600") as board:
        eventually(lambda: len(json.loads(board.fetch("data/plugin/scalars/tags"))) >= runs, 900)
        yield board, time.perf_counter() - start


def seconds_until(page, address, locator):
    start = time.perf_counter()
    page.goto(address, wait_until="commit")
    # Playwright's own waiting backs off to half a second, which is too coarse.
    while not locator.count():
        if time.perf_counter() - start > 300:
            raise TimeoutError(f"No chart at {address}")
        time.sleep(0.05)
    return time.perf_counter() - start


def seconds_before_the_tab(page):
    """How long TensorBoard's own page took to start the tab's frame. The stock tab waits for it too."""
    return Tab(page).frame.evaluate("performance.timeOrigin - parent.performance.timeOrigin") / 1000


def replies_of(page):
    """A list that gains the address and size of each of the plugin's replies."""
    replies = []

    def take(response):
        if "/plugin/layerview/" in response.url:
            replies.append((urllib.parse.unquote_plus(response.url), int(response.headers["content-length"])))

    page.on("response", take)
    return replies


def frame_rates(tab, log):
    for action in ("moving the cursor", "zooming", "scrolling"):
        tab.settle()
        report(f"{log}: {action}", f"{tab.frame.evaluate(FRAME_RATE, action):.0f} frames a second")


def wide(browser, root, quick):
    series, snapshots, repeats = (120, 20, 1) if quick else (3000, 500, 5)
    ours, stock = root / f"wide-{series}", root / f"stock-{series}"
    if not ours.exists():
        tab_logs.write_wide(ours / "run", series, snapshots)
    if not stock.exists():
        tab_logs.write_wide_stock(stock / "run", series, snapshots)
    log, shells = f"{series:,} series by {snapshots} snapshots", []
    times = {(pause, name): [] for pause in (0, PAUSE) for name in ("stock", "Layers")}
    for repeat, pause in itertools.product(range(repeats), (0, PAUSE)):
        with loaded(stock) as (board, reading), browser.new_page(viewport=VIEWPORT) as page:
            time.sleep(pause)
            drawing = seconds_until(page, f"{board.url}#histograms", page.locator(STOCK_CHART))
            times[pause, "stock"].append((reading, drawing))
        with loaded(ours) as (board, reading), browser.new_page(viewport=VIEWPORT) as page:
            time.sleep(pause)
            replies = replies_of(page)
            overview = page.frame_locator("iframe").locator(DRAWN.format("overview"))
            times[pause, "Layers"].append((reading, seconds_until(page, f"{board.url}#layerview", overview)))
            shells += [seconds_before_the_tab(page)] if pause else []
            if repeat == repeats - 1 and pause:
                frame_rates(Tab(page), log)
                report(f"{log}: largest reply", f"{max(size for _, size in replies):,} bytes")
    for what, pause, parts in [
        ("command to chart", 0, slice(None)),
        ("page to chart, opened at once", 0, slice(1, None)),
        (f"page to chart, opened after {PAUSE} s", PAUSE, slice(1, None)),
    ]:
        theirs, own = (np.array(times[pause, name])[:, parts].sum(axis=1) for name in ("stock", "Layers"))
        ratios = own / theirs
        seconds = f"Layers {np.median(own):.2f} s, stock {np.median(theirs):.2f} s"
        report(
            f"{log}: {what}", f"{seconds}; {np.median(ratios):.2f} [{ratios.min():.2f}, {ratios.max():.2f}]"
        )
    report(f"{log}: of each, TensorBoard's own page", f"{np.median(shells):.2f} s")


def long(browser, root, quick):
    steps = 20_000 if quick else 1_000_000
    with tempfile.TemporaryDirectory(dir=root) as logdir:
        planted, log = tab_logs.write_long(Path(logdir, "run"), steps), f"{steps:,} steps of 5 metrics"
        with loaded(logdir) as (board, _), browser.new_page(viewport=VIEWPORT) as page:
            replies = replies_of(page)
            chart = page.frame_locator("iframe").locator(DRAWN.format("batch"))
            seconds = seconds_until(page, f"{board.url}#layerview", chart)
            report(f"{log}: open the page to first chart", f"{seconds:.2f} s")
            frame_rates(Tab(page), log)
            report(f"{log}: largest reply", f"{max(size for _, size in replies):,} bytes")
            seen = []
            for step in planted:
                for reach in (steps, steps // 10, steps // 1000, 5):
                    window = {"from": step - reach, "to": step + reach, "buckets": 800}
                    columns = ask(board, "scalars", run="run", name="loss", **window)["columns"]
                    seen.append(step in columns["max_step"][columns["max"] == 100])
            report(f"{log}: spikes at full height and step, 4 zooms", f"{sum(seen)} of {len(seen)}")


def many(browser, root, quick):
    runs = 5 if quick else 50
    with tempfile.TemporaryDirectory(dir=root) as logdir:
        tab_logs.write_many(Path(logdir), runs)
        with loaded(logdir, runs) as (board, _), browser.new_page(viewport=VIEWPORT) as page:
            replies = replies_of(page)
            overview = page.frame_locator("iframe").locator(DRAWN.format("overview"))
            seconds = seconds_until(page, f"{board.url}#layerview", overview)
            Tab(page).settle()
            read = [run for run in range(runs) if any(f'"run_{run}"' in address for address, _ in replies)]
            report(f"{runs} runs: open the page to whole overview", f"{seconds:.2f} s")
            report(f"{runs} runs: runs that the tab asked about", len(read))


def live(browser, root, quick):
    rng, snapshots = np.random.default_rng(0), 20 if quick else 400
    with tempfile.TemporaryDirectory(dir=root) as logdir, lv.Recorder(logdir) as recorder:

        def record(step):
            recorder.log_scalars({"loss": rng.random()}, step=step)
            recorder.log_tensors({f"dense_{i}/kernel": rng.normal(size=256) for i in range(40)}, step=step)

        for step in range(snapshots):
            record(step)
        recorder.flush()
        with tensorboard(logdir) as board, browser.new_page(viewport=VIEWPORT) as page:
            replies = replies_of(page)
            tab = Tab.open(page, board)
            sizes = []
            for step in (snapshots - 1, snapshots):
                tab.wait_for_step(step)
                page.wait_for_timeout(1000)
                sizes.append(sum(size for address, size in replies if "/_tab/" in address))
                replies.clear()
                record(step + 1)
                recorder.flush()
            report(
                f"live, {snapshots} snapshots: first load, then one more",
                f"{sizes[0]:,} bytes, then {sizes[1]:,}",
            )


def main():
    parts = {part.__name__: part for part in (wide, long, many, live)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="small logs, to see that the script works")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--keep", type=Path, help="a directory that keeps the widest logs for the next run")
    arguments = parser.parse_args()
    logging.getLogger("tb_layerview").setLevel(logging.ERROR)  # Findings on made-up logs mean nothing.
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        root = (arguments.keep or Path(scratch)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        for name in [arguments.only] if arguments.only else parts:
            parts[name](browser, root, arguments.quick)


if __name__ == "__main__":
    main()
