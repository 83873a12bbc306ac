import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

import tb_layerview as lv
from tb_layerview import tfp as lvtfp

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "compiled"])
def test_each_step_is_logged_once_under_the_variables_names(tmp_path, wrap):
    kernel, scale = tf.Variable([1.0, 2.0], name="dense/kernel"), tf.Variable(4.0, name="scale")
    optimizer = tf_keras.optimizers.SGD(0.25)

    def loss():
        return scale**2 + tf.reduce_sum(kernel**2)

    with lv.Recorder(tmp_path, histogram_freq="2 steps"):
        losses = wrap(lambda: tfp.math.minimize(loss, 5, optimizer, trace_fn=lvtfp.vi_tracer()))()
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_array_equal(run.scalars("loss").values, losses)
    assert run.histogram_paths() == ["dense/kernel", "parameters/scale"]
    # Each step halves the variables; a gradient is twice the value before its step.
    weights, gradients = (run.histograms("parameters/scale", kind=kind) for kind in ("weights", "gradients"))
    assert (weights.steps.tolist(), weights.max.tolist()) == ([2, 4], [1.0, 0.25])
    assert gradients.max.tolist() == [4.0, 1.0]


def test_a_surrogate_posterior_is_logged_until_it_converges(tmp_path):
    posterior = tfp.distributions.Normal(tf.Variable(3.0, name="loc"), 1.0)
    with lv.Recorder(tmp_path):
        steps = tfp.vi.fit_surrogate_posterior(
            tfp.distributions.Normal(0.0, 1.0).log_prob,
            posterior,
            tf_keras.optimizers.SGD(0.5),
            num_steps=30,
            convergence_criterion=tfp.optimizer.convergence_criteria.LossNotDecreasing(
                atol=1e3, min_num_steps=7
            ),
            trace_fn=lvtfp.vi_tracer(every=2, trace_fn=lambda quantities: quantities.step),
            seed=[0, 1],
        )
    run, taken = lv.read_run(tmp_path), int(steps[-1]) + 1
    assert taken < 30
    assert run.scalars("loss").steps.tolist() == list(range(2, taken + 1, 2))
    assert run.histogram_paths(kind="gradients") == ["parameters/loc"]


def test_a_stateless_fit_is_named_by_its_structure(tmp_path):
    class Descent:
        def init(self, parameters):
            return ()

        def update(self, gradients, state, parameters):
            return tf.nest.map_structure(lambda gradient: -0.25 * gradient, gradients), state

    with lv.Recorder(tmp_path, histogram_freq="1 step"):
        tfp.math.minimize_stateless(
            lambda p: p["z"] ** 2 + p["head"]["bias"] ** 2,
            {"z": tf.constant(8.0), "head": {"bias": tf.constant(2.0)}},
            2,
            Descent(),
            trace_fn=lvtfp.vi_tracer(),
        )
    run = lv.read_run(tmp_path)
    assert run.histograms("head/bias").max.tolist() == [1.0, 0.5]
    assert run.histograms("parameters/z", kind="gradients").max.tolist() == [16.0, 8.0]
