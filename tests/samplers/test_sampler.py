import subprocess
import sys

import numpy as np
import pytest
from arviz_stats.base import array_stats

import tb_layerview as lv
from tb_layerview._core.draws import DrawKey
from tb_layerview._recorder import active
from tb_layerview._runs.run import log_of
from tb_layerview._samplers import pace, sampler
from tests.chains import by_element, correlated, final, worst


def record(log_dir, draws, stats=None, block=50, **options):
    with lv.Recorder(log_dir, **options) as rec:
        for i in range(0, next(iter(draws.values())).shape[1], block):
            rec.log_draws(
                {name: values[:, i : i + block] for name, values in draws.items()},
                stats and {name: values[:, i : i + block] for name, values in stats.items()},
            )
    return lv.read_run(log_dir)


def test_draws_come_back_exactly_and_without_warm_up(tmp_path):
    mu, w = correlated((3, 90)), correlated((3, 90, 2, 3)).astype(np.float32)
    flags, counts = mu > 1, np.arange(270).reshape(3, 90)
    with lv.Recorder(tmp_path) as rec:
        for i in range(90):
            draw = {"mu": mu[:, [i]], "layer": {"w": w[:, [i]]}, "n": counts[:, [i]]}
            rec.log_draws(draw, stats={"diverging": flags[:, [i]]}, warmup=i < 30)
            draw["mu"][:] = 0
    run = lv.read_run(tmp_path)
    assert run.draw_names() == ["mu", "layer/w", "n"]
    for name, given in [("mu", mu), ("layer/w", w), ("n", counts)]:
        np.testing.assert_array_equal(run.draws(name), given[:, 30:], strict=True)
    np.testing.assert_array_equal(run.sampler_stats("diverging"), flags[:, 30:], strict=True)
    assert run.chain_diagnostics("mu").draws[-1] == 60
    assert final(run, "mu") == pytest.approx(worst(mu[:, 30:]))
    with pytest.raises(KeyError, match="Nearest: 'mu'"):
        run.draws("mu2")


def test_every_point_of_the_diagnostics_equals_arviz_on_the_draws_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "ALLOWANCE", 1e9)
    w, energy = correlated((4, 301, 3, 4)), correlated((4, 301), seed=1, correlation=0.9)
    run = record(tmp_path, {"w": w}, {"energy": energy})
    found = run.chain_diagnostics("w")
    assert found.draws.tolist() == [50, 100, 150, 200, 250, 300, 301]
    for i, count in enumerate(found.draws):
        assert [found.r_hat[i], found.ess_bulk[i], found.ess_tail[i]] == pytest.approx(worst(w[:, :count]))
    assert log_of(run).chains.bfmi[-1].values == pytest.approx(array_stats.bfmi(energy))


def test_the_worst_element_is_found_even_where_its_trace_is_not_stored(tmp_path):
    w = correlated((2, 100, 300))
    w[0, :, 1] += 3
    run = record(tmp_path, {"w": w})
    chains = log_of(run).chains
    assert 1 not in chains.parameter("w").elements
    np.testing.assert_array_equal(run.draws("w"), w[:, :, chains.parameter("w").elements])
    assert final(run, "w") == pytest.approx(worst(w))
    assert (chains.convergence("w")[-1].worst[0], chains.convergence("w")[-1].examined) == (1, 300)
    assert any("128 of its 300 elements" in note.reason for note in run.notes)


def test_short_of_memory_diagnostics_say_that_they_rest_on_a_thinned_subset(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "HELD_VALUES", 4 * 2 * 8 * 150)
    w = correlated((2, 500, 20))
    found = log_of(record(tmp_path, {"w": w}, block=37)).chains.convergence("w")[-1]
    assert (found.draws, found.examined, found.thinning) == (500, 8, 4)
    assert found.ess_bulk == pytest.approx(by_element(w[:, ::4])[1, found.worst[1]])


def test_constant_elements_are_passed_over_but_nan_draws_and_stuck_chains_are_not(tmp_path):
    masked, spoilt, stuck = (correlated((2, 60, 5), seed) for seed in range(3))
    masked[:, :, :3] = 0
    spoilt[1, 7, 4] = np.nan
    stuck[:, :, 2] = [[0], [1]]
    run = record(tmp_path, {"masked": masked, "spoilt": spoilt, "stuck": stuck})
    assert final(run, "masked")[0] == pytest.approx(worst(masked[:, :, 3:])[0])
    assert np.isnan(final(run, "spoilt")).all()
    assert final(run, "stuck")[0] > 100


def test_a_single_chain_has_an_ess_and_no_r_hat(tmp_path):
    w = correlated((1, 80, 4))
    r_hat, bulk, _ = final(record(tmp_path, {"w": w}), "w")
    assert np.isnan(r_hat)
    assert bulk == pytest.approx(array_stats.ess(w, chain_axis=0, draw_axis=1).min())


def test_a_resumed_run_is_one_chain_and_supersedes_later_draws(tmp_path):
    w, other = correlated((2, 200, 3)), correlated((2, 80, 3), seed=1)
    record(tmp_path, {"w": w[:, :100]})
    assert final(record(tmp_path, {"w": w[:, 100:]}, resume="always"), "w") == pytest.approx(worst(w))
    run = record(tmp_path, {"w": other}, initial_step=70)
    joined = np.concatenate([w[:, :70], other], axis=1)
    np.testing.assert_array_equal(run.draws("w"), joined)
    assert final(run, "w") == pytest.approx(worst(joined))
    assert np.all(np.diff(run.chain_diagnostics("w").draws) > 0)


def test_names_that_are_paths_fill_the_tree_with_the_draw_as_the_step(tmp_path):
    kernel = correlated((2, 40, 3, 5))
    run = record(tmp_path, {"dense/kernel": kernel, "noise": kernel}, block=7, histogram_freq="10 steps")
    assert [(layer.path, layer.params) for layer in run.layers] == [("dense", 15)]
    histograms = run.histograms("dense/kernel")
    assert histograms.steps.tolist() == [10, 20, 30, 40]
    np.testing.assert_array_equal(histograms.max, kernel[:, 9::10].max(axis=(0, 2, 3)))


def test_a_block_far_larger_than_a_record_is_stored_whole(tmp_path):
    w = np.random.default_rng(0).normal(size=(8, 1500, 100))
    with lv.Recorder(tmp_path) as rec:
        rec.log_draws({"w": w}, warmup=True)
    np.testing.assert_array_equal(log_of(lv.read_run(tmp_path)).chains.parameter("w").values, w)


@pytest.mark.parametrize(
    ("draws", "stats", "cause"),
    [
        (np.zeros((2, 3)), None, "Draws need names"),
        ({"a": np.zeros(3)}, None, r"'a' has shape \(3,\); it must be \[chain, draw"),
        ({"a": np.zeros((2, 3))}, {"energy": np.zeros((3, 2))}, r"agree in \[chain, draw\]"),
        ({"a": np.zeros((2, 3))}, {"energy": np.zeros((2, 3, 4))}, r"must be \[chain, draw\]"),
        ({"a": np.zeros((2, 3), complex)}, None, "only real numbers"),
        ({"a": np.zeros((4, 3)), "mu": np.zeros((4, 3))}, None, "'mu' has 4 chains"),
    ],
)
def test_wrong_arrays_raise_at_once_and_leave_nothing(tmp_path, draws, stats, cause):
    with lv.Recorder(tmp_path) as rec:
        rec.log_draws({"mu": np.zeros((2, 3))})
        with pytest.raises(lv.LayerViewError, match=cause):
            rec.log_draws(draws, stats)
    assert lv.read_run(tmp_path).draw_names() == ["mu"]


def test_draws_are_recorded_without_tensorflow_or_arviz(tmp_path):
    script = (
        "import sys; sys.modules['arviz_stats'] = sys.modules['tensorflow'] = None\n"
        "import numpy as np, tb_layerview as lv\n"
        "with lv.Recorder(sys.argv[1]) as rec: rec.log_draws({'mu': np.ones((2, 50))})"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path], check=True)
    run = lv.read_run(tmp_path)
    assert run.draws("mu").shape == (2, 50) and len(run.chain_diagnostics("mu")) == 0
    assert "arviz-stats" in run.notes[0].reason


def test_a_resumed_run_that_gets_all_its_elements_back_keeps_its_thinning(tmp_path):
    draws = correlated((2, 40, 3))
    with lv.Recorder(tmp_path):
        sampler.sampler_of(active.current()).append({DrawKey("w"): draws}, every=5)
    with lv.Recorder(tmp_path, resume="always"):
        sampler.sampler_of(active.current()).widen({"w": draws.swapaxes(0, 1)})
    assert lv.read_run(tmp_path).chain_diagnostics("w").thinning[-1] == 5
