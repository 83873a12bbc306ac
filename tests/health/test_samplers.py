import numpy as np

import tb_layerview as lv
from tests.chains import correlated
from tests.health.scripted import brief

SHAPE = (4, 600)


def run_of(log_dir, draws, diverging=None, warmup=0):
    diverging = np.zeros(draws.shape[:2], bool) if diverging is None else diverging
    with lv.Recorder(log_dir) as recorder:
        for part in filter(
            lambda part: part.start < part.stop, (slice(0, warmup), slice(warmup, draws.shape[1]))
        ):
            stats = {"diverging": diverging[:, part]}
            recorder.log_draws({"mu": draws[:, part]}, stats=stats, warmup=part.stop == warmup)
    return lv.read_run(log_dir)


def test_chains_that_mix_have_no_findings_whatever_happened_in_warm_up(tmp_path):
    draws, diverging = correlated(SHAPE), np.zeros(SHAPE, bool)
    draws[0, :100], diverging[:, :100] = 50, True
    assert brief(run_of(tmp_path, draws, diverging, warmup=100)) == []


def test_chains_apart_are_one_finding_that_names_the_element(tmp_path):
    draws = correlated((*SHAPE, 3))
    draws[:2, :, 1] += 10
    (finding,) = lv.diagnose(run_of(tmp_path, draws))
    assert (finding.rule, finding.severity, finding.path) == ("not-mixing", "error", None)
    assert "mu[1]" in finding.message
    assert [echo.rule for echo in finding.echoes] == ["low-ess"]


def test_slow_chains_that_agree_have_low_ess(tmp_path):
    assert [f.rule for f in lv.diagnose(run_of(tmp_path, correlated(SHAPE, correlation=0.92)))] == ["low-ess"]


def test_chains_that_have_only_begun_are_not_judged(tmp_path):
    assert brief(run_of(tmp_path, correlated((4, 30), correlation=0.99))) == []


def test_divergences_are_counted_from_the_first(tmp_path):
    diverging = np.zeros(SHAPE, bool)
    diverging[2, 299::10] = True
    run = run_of(tmp_path, correlated(SHAPE), diverging)
    assert brief(run) == [("divergences", "warning", None, 300)]
    assert "31 of 2,400" in lv.diagnose(run)[0].message
