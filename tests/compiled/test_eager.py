from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tb_layerview as lv


def test_with_no_recorder_nothing_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [lv.due(1), lv.log_scalars({"loss": 1.0}), lv.log_tensors({"w": np.ones(2)})]
    assert (results, list(tmp_path.iterdir())) == ([False, None, None], [])


def test_threads_share_the_active_recorder_and_lose_nothing(tmp_path):
    splits = ["train", "validation", "test", "predict"]

    def work(split):
        for step in range(1, 101):
            lv.log_scalars({"loss": step}, step=step, split=split)
            if lv.due(step):
                lv.log_tensors({"model": {f"w{step % 3}": np.full(4, step)}}, step=step, split=split)

    with lv.Recorder(tmp_path, histogram_freq="5 steps"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, splits))
    run = lv.read_run(tmp_path)
    for split in splits:
        assert run.scalars("loss", split=split).values.tolist() == list(range(1, 101))
        assert run.histograms("model/w0", split=split).mean.tolist() == list(range(15, 101, 15))
