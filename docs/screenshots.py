"""Makes docs/images/*.png from real runs, in both themes.

    python -m docs.screenshots [LOGDIR]

Runs that LOGDIR already holds are not trained again.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import tb_layerview as lv
from tests.browsing import chromium
from tests.server.asking import wait_until_loaded
from tests.serving import tensorboard
from tests.tab.driving import VIEWPORT, Tab

IMAGES = Path(__file__).parent / "images"
BLOCKS, BROKEN_BLOCK, BATCH = 10, 7, 32
EPOCHS, EPOCH_STEPS, BROKEN_EPOCH, MISLABELLED_STEP = 16, 1000, 10, 5500

VIEWS = {
    "tab": {"runs": ["deep/faulty"], "statistic": "dead", "logY": True},
    "sections": {"runs": ["transformer"], "layer": "block_1/attention"},
    "compare": {
        "runs": ["deep/healthy", "deep/faulty"],
        "statistic": "update_ratio",
        "compare": "ratio",
        "metrics": 1,
        "logY": True,
    },
}


def train_deep(log_dir, faulty):
    """Ten blocks on noisy digits. A faulty run has a mislabelled batch, and later a broken bias."""
    import keras
    from sklearn.datasets import load_digits

    from tb_layerview.keras import LayerView

    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x, rng = (x / 16).astype("float32"), np.random.default_rng(0)

    def batches():
        for step in range(1, 10**6):
            chosen = rng.integers(0, 1440, BATCH)
            noise = 0.25 * rng.standard_normal((BATCH, 64), np.float32)
            yield x[chosen] + noise, (y[chosen] + (faulty and step == MISLABELLED_STEP)) % 10

    def break_bias(epoch, logs):
        if faulty and epoch == BROKEN_EPOCH:
            bias = blocks[BROKEN_BLOCK - 1].get_layer("dense").bias
            bias.assign(np.where(np.arange(64) < 8, bias.numpy(), -50))

    def block(name):
        return keras.Sequential(
            [keras.layers.Dense(64, name="dense"), keras.layers.ReLU(name="relu")], name=name
        )

    blocks = [block(f"block_{i + 1}") for i in range(BLOCKS)]
    model = keras.Sequential([keras.Input((64,)), *blocks, keras.layers.Dense(10, name="head")], name="deep")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=break_bias),
        LayerView(log_dir, config={"planted_faults": faulty}),
    ]
    validation = (x[1440:], y[1440:])
    model.fit(
        batches(),
        steps_per_epoch=EPOCH_STEPS,
        epochs=EPOCHS,
        validation_data=validation,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )


def train_transformer(log_dir):
    from demo import transformer

    transformer.main(str(log_dir))


def photograph(browser, board, theme):
    for name, view in VIEWS.items():
        with browser.new_page(viewport=VIEWPORT, color_scheme=theme) as page:
            tab = Tab.open(page, board, **view).settle()
            if name == "tab":
                tab.find("[data-finding]").first.wait_for()
            page.wait_for_timeout(2000)
            tab.settle().page.screenshot(path=IMAGES / f"{name}-{theme}.png")
            if name == "tab":
                tab.role("button", f"Open the spike at step {MISLABELLED_STEP:,}", exact=False).click()
                tab.settle().find("dialog").screenshot(path=IMAGES / f"spike-{theme}.png")


def main(logdir):
    trainers = {
        "deep/healthy": lambda path: train_deep(path, faulty=False),
        "deep/faulty": lambda path: train_deep(path, faulty=True),
        "transformer": train_transformer,
    }
    for name, train in trainers.items():
        if not (logdir / name).exists():
            train(logdir / name)
    IMAGES.mkdir(exist_ok=True)
    with tensorboard(logdir) as board, chromium() as browser:
        runs = lv.read_runs(logdir)
        wait_until_loaded(board, {name: run.scalars("loss").steps[-1] for name, run in runs.items()})
        for theme in ("light", "dark"):
            photograph(browser, board, theme)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve())
