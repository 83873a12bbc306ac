import collections
import gc
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tb_layerview as lv
from tb_layerview import tfp as lvtfp
from tb_layerview._runs.run import log_of
from tb_layerview.tfp import _chain_tracer
from tests.chains import final, worst
from tests.tfp.kernels import adaptive_hmc, log_prob, random_walk, start

pytestmark = pytest.mark.slow


def sample(kernel, state, tracer, count=12):
    return tfp.mcmc.sample_chain(count, state, kernel=kernel, trace_fn=tracer, seed=[1, 2])


def by_chain(values):
    return np.swapaxes(values, 0, 1)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_each_call_logs_exactly_its_draws_and_passes_on_the_users_trace(tmp_path, wrap):
    tracer = lvtfp.chain_tracer(["w", "b"], num_warmup=4, trace_fn=lambda _, results: results.inner_results)
    draw = wrap(lambda: sample(adaptive_hmc(), start(2), tracer))
    with lv.Recorder(tmp_path):
        (w, b), results = draw()
        (_, again), _ = draw()
    run = lv.read_run(tmp_path)
    np.testing.assert_array_equal(run.draws("b"), by_chain(np.concatenate([b[4:], again])))
    np.testing.assert_array_equal(run.draws("w")[:, :8], by_chain(w[4:]))
    assert final(run, "w") == pytest.approx(worst(run.draws("w")))
    expected = {
        "log_prob": log_prob(w, b),
        "acceptance": np.exp(np.minimum(results.log_accept_ratio, 0)),
        "step_size": np.repeat(np.reshape(results.accepted_results.step_size, (12, 1)), 2, axis=1),
    }
    assert set(log_of(run).chains.stat_names) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(run.sampler_stats(name)[:, :8], by_chain(values[4:]), rtol=1e-5)


def test_nuts_is_found_inside_a_transformed_and_adapted_kernel(tmp_path):
    sizes = [tf.constant([[0.2], [5.0]]), tf.constant([0.4, 5.0])]
    nuts = tfp.mcmc.NoUTurnSampler(log_prob, sizes, max_tree_depth=3, max_energy_diff=5.0)
    transformed = tfp.mcmc.TransformedTransitionKernel(nuts, [tfp.bijectors.Identity(), tfp.bijectors.Exp()])
    kernel = tfp.mcmc.SimpleStepSizeAdaptation(transformed, num_adaptation_steps=0)
    tracer = lvtfp.chain_tracer(trace_fn=lambda _, results: results.inner_results.inner_results)
    with lv.Recorder(tmp_path):
        (_, b), results = sample(kernel, start(2), tracer, count=5)
    run = lv.read_run(tmp_path)
    np.testing.assert_array_equal(run.draws("state_1"), by_chain(b))
    np.testing.assert_array_equal(run.sampler_stats("energy"), by_chain(results.energy))
    np.testing.assert_array_equal(run.sampler_stats("diverging"), by_chain(results.has_divergence))
    assert run.sampler_stats("diverging").any(axis=1).tolist() == [False, True]
    depths = np.ceil(np.log2(results.leapfrogs_taken + 1))
    np.testing.assert_array_equal(run.sampler_stats("tree_depth"), by_chain(depths))
    np.testing.assert_allclose(run.sampler_stats("step_size")[:, 0], [0.3, 5.0])


@pytest.mark.parametrize(("chains", "count"), [((), 1), ((3,), 3), ((2, 3), 6)])
def test_the_chains_are_the_axes_of_the_log_probability(tmp_path, chains, count):
    with lv.Recorder(tmp_path):
        (w, _), trace = sample(random_walk(), start(*chains), lvtfp.chain_tracer(every=3))
    run = lv.read_run(tmp_path)
    assert trace == ()
    np.testing.assert_array_equal(run.draws("state_0"), by_chain(np.reshape(w[2::3], (4, count, 3))))
    assert log_of(run).chains.parameter("state_0").steps.tolist() == [3, 6, 9, 12]
    assert run.chain_diagnostics("state_0").thinning.tolist() == [3]


def test_of_replicas_the_first_is_the_chain(tmp_path):
    kernel = tfp.mcmc.ReplicaExchangeMC(log_prob, [1.0, 0.5, 0.1], random_walk)
    with lv.Recorder(tmp_path):
        (w, b), _ = sample(kernel, start(2), lvtfp.chain_tracer(), count=3)
    logged = lv.read_run(tmp_path).sampler_stats("log_prob")
    np.testing.assert_allclose(logged, by_chain(log_prob(w, b)), rtol=1e-5)


class Counting(tfp.mcmc.TransitionKernel):
    is_calibrated = True

    def bootstrap_results(self, state):
        return ()

    def one_step(self, state, results, seed=None):
        return tf.nest.map_structure(lambda part: part + 1, state), ()


@pytest.mark.parametrize(
    ("state", "names"),
    [
        (0.0, ["state"]),
        ({"z": 0.0, "dense": {"kernel": 0.0}}, ["z", "dense/kernel"]),
        (collections.namedtuple("State", "mu tau")(0.0, 0.0), ["mu", "tau"]),
    ],
)
def test_any_structure_gets_clean_names_even_under_a_kernel_that_reports_nothing(tmp_path, state, names):
    with lv.Recorder(tmp_path):
        sample(Counting(), state, lvtfp.chain_tracer(), count=3)
    run = lv.read_run(tmp_path)
    assert run.draw_names() == names
    assert run.draws(names[-1]).tolist() == [[1, 2, 3]]
    assert "taken as one chain" in run.notes[0].reason


def test_a_compiled_sampler_logs_to_the_recorder_that_is_active_when_it_runs(tmp_path):
    draw = tf.function(lambda: sample(Counting(), 0.0, lvtfp.chain_tracer(num_warmup=1), count=300))
    draw()
    for name in "ab":
        with lv.Recorder(tmp_path / name) as rec:
            draw()
            rec.flush()
            assert lv.read_run(tmp_path / name).draws("state").tolist() == [list(range(2, 301))]


def counted(log_dir):
    return lv.read_run(log_dir).draws("state")[0].tolist()


def test_a_compiled_loop_hands_over_its_draws_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(_chain_tracer, "_GATHER_SECONDS", np.inf)
    monkeypatch.setattr(_chain_tracer._Feed, "take", None)
    tracer = lvtfp.chain_tracer(every=3, num_warmup=7)
    with lv.Recorder(tmp_path) as rec:
        draw = tf.function(lambda first: sample(Counting(), first, tracer, count=50))
        draw(tf.constant(0.0))
        rec.flush()
        draw(tf.constant(50.0))
        del draw
        gc.collect()
    assert counted(tmp_path) == list(range(9, 101, 3))


def test_draws_are_written_while_a_compiled_loop_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(_chain_tracer, "_GATHER_SECONDS", 0)
    with lv.Recorder(tmp_path) as rec:
        tf.function(lambda: sample(Counting(), 0.0, lvtfp.chain_tracer(), count=5))()
        rec._session.flush()  # Unlike the recorder's, this fetches no draws.
        assert counted(tmp_path) == [1, 2, 3, 4, 5]


def test_a_compiled_chain_that_raises_keeps_its_draws_and_can_run_again(tmp_path):
    class Failing(Counting):
        def one_step(self, state, results, seed=None):
            return tf.debugging.check_numerics(tf.where(state == 40, np.nan, state + 1), "planted"), ()

    draw = tf.function(lambda first: sample(Failing(), first, lvtfp.chain_tracer(), count=60))
    with lv.Recorder(tmp_path):
        with pytest.raises(tf.errors.InvalidArgumentError, match="planted"):
            draw(tf.constant(0.0))
        draw(tf.constant(41.0))
    assert counted(tmp_path) == [*range(1, 41), *range(42, 102)]


def test_draws_stay_in_order_across_loops_of_every_sort(tmp_path):
    def chain(first):
        return sample(Counting(), first, lvtfp.chain_tracer(), count=100)

    two = tf.function(lambda first: (chain(first), chain(first + 100)))
    shapeless = tf.function(chain, input_signature=[tf.TensorSpec(None)])
    with lv.Recorder(tmp_path):
        two(tf.constant(0.0))
        chain(200.0)
        two(tf.constant(300.0))
        shapeless(500.0)
        two(tf.constant(600.0))
    assert counted(tmp_path) == list(range(1, 801))


def test_waiting_draws_stay_with_the_recorder_that_was_active_when_they_were_drawn(tmp_path):
    draw = tf.function(lambda first: sample(Counting(), first, lvtfp.chain_tracer(), count=3))
    with lv.Recorder(tmp_path / "outer"):
        draw(tf.constant(0.0))
        with lv.Recorder(tmp_path / "inner"):
            draw(tf.constant(10.0))
        draw(tf.constant(3.0))
    assert counted(tmp_path / "outer") == [1, 2, 3, 4, 5, 6]
    assert counted(tmp_path / "inner") == [11, 12, 13]


def test_flushes_from_another_thread_lose_and_reorder_nothing(tmp_path):
    draw = tf.function(lambda: sample(Counting(), 0.0, lvtfp.chain_tracer(), count=5000))
    draw.get_concrete_function()
    with lv.Recorder(tmp_path) as rec:
        thread = threading.Thread(target=draw)
        thread.start()
        while thread.is_alive():
            rec.flush()
    assert counted(tmp_path) == list(range(1, 5001))


def test_a_traced_chain_can_be_differentiated(tmp_path):
    draw = tf.function(lambda first: sample(Counting(), first, lvtfp.chain_tracer(), count=3).all_states)
    first = tf.constant(0.0)
    with lv.Recorder(tmp_path), tf.GradientTape() as tape:
        tape.watch(first)
        states = draw(first)
    assert tape.gradient(states, first) == 3
    assert counted(tmp_path) == [1, 2, 3]


def test_mistakes_raise_with_their_cause():
    with pytest.raises(ValueError, match="every must be at least 1"):
        lvtfp.chain_tracer(every=0)
    with pytest.raises(ValueError, match="names must differ"):
        lvtfp.chain_tracer(["a", "a"])
    with pytest.raises(ValueError, match="names has 1 entries, but the state has 2 parts"):
        sample(Counting(), start(2), lvtfp.chain_tracer(["w"]))
    with pytest.raises(lv.LayerViewError, match=r"sample_chain\(jit_compile=True\)"):
        tf.function(
            lambda: sample(Counting(), 0.0, lvtfp.chain_tracer()), autograph=False, jit_compile=True
        )()
