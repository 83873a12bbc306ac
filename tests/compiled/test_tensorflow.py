import warnings

import numpy as np
import pytest
import tensorflow as tf

import tb_layerview as lv

pytestmark = pytest.mark.slow


def points(log_dir, name="loss", **where):
    series = lv.read_run(log_dir).scalars(name, **where)
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def test_one_trace_serves_no_recorder_and_then_each_in_turn(tmp_path):
    @tf.function
    def step(s):
        with tf.name_scope("scope"):
            lv.log_scalars({"loss": tf.cast(s, tf.float32) / 2, "rate": 0.5}, step=s, split="test")

    step(tf.constant(1))
    with lv.Recorder(tmp_path / "outer"):
        step(tf.constant(2))
        with lv.Recorder(tmp_path / "inner"):
            step(tf.constant(3))
        step(tf.constant(4))
    step(tf.constant(5))
    assert step.experimental_get_tracing_count() == 1
    assert points(tmp_path / "outer", split="test") == {2: 1.0, 4: 2.0}
    assert points(tmp_path / "inner", "rate", split="test") == {3: 0.5}
    assert lv.read_run(tmp_path / "inner").scalar_names(split="test") == ["loss", "rate"]


def test_the_default_step_and_a_variable_are_read_when_the_function_runs(tmp_path):
    counter = tf.Variable(10, dtype=tf.int64)

    @tf.function
    def step():
        counter.assign_add(1)
        lv.log_scalars({"default": counter})
        lv.log_scalars({"variable": 1.0}, step=counter)

    with lv.Recorder(tmp_path) as rec:
        for rec.step in (3, 7):
            step()
    assert points(tmp_path, "default") == {3: 11, 7: 12}
    assert list(points(tmp_path, "variable")) == [11, 12]


def test_due_skips_the_work_in_a_while_loop(tmp_path):
    worked = tf.Variable(0)

    @tf.function
    def loop():
        for s in tf.range(1, 8):
            if lv.due(s):
                worked.assign_add(1)
                lv.log_tensors({"dense": {"kernel": tf.fill([2, 3], s)}}, step=s)

    loop()
    assert worked.numpy() == 0
    with lv.Recorder(tmp_path, histogram_freq="3 steps"):
        loop()
    histograms = lv.read_run(tmp_path).histograms("dense/kernel")
    assert (worked.numpy(), histograms.steps.tolist(), histograms.max.tolist()) == (2, [3, 6], [3, 6])


def test_graph_mode_returns_the_op_to_run(tmp_path):
    with tf.Graph().as_default():
        s = tf.compat.v1.placeholder(tf.int64, ())
        weight = tf.Variable([1.0, 3.0])
        scalars = lv.log_scalars({"loss": tf.reduce_sum(weight)}, step=s)
        tensors = tf.cond(lv.due(s), lambda: lv.log_tensors({"w": weight}, step=s), tf.no_op)
        with tf.compat.v1.Session() as session, lv.Recorder(tmp_path, histogram_freq="2 steps"):
            session.run(weight.initializer)
            for step in (1, 2, 3):
                session.run([scalars, tensors], {s: step})
    assert points(tmp_path) == {1: 4, 2: 4, 3: 4}
    assert lv.read_run(tmp_path).histograms("w").steps.tolist() == [2]


def test_sparse_gradients_narrow_floats_and_unknown_shapes(tmp_path):
    table = tf.Variable(tf.ones([10, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(rows):
        with tf.GradientTape() as tape:
            found = tf.gather(table, rows)
            lv.log_tensors({"rows": tf.cast(found, tf.bfloat16)}, kind="activations", step=1)
            loss = tf.reduce_sum(found)
        lv.log_tensors({"table": tape.gradient(loss, table)}, kind="gradients", step=1)
        lv.log_scalars({"row": rows, "pair": [loss, 2.0]}, step=1)

    with lv.Recorder(tmp_path):
        step([4, 4, 5])
    run = lv.read_run(tmp_path)
    gradient = run.histograms("table", kind="gradients")
    assert (gradient.count[0], gradient.zeros[0], gradient.max[0]) == (20, 16, 2)
    assert run.histograms("rows", kind="activations").count[0] == 6
    assert (points(tmp_path, "row/2"), points(tmp_path, "pair/0")) == ({1: 5}, {1: 6})


@pytest.mark.parametrize("traced_early", [False, True])
def test_xla_warns_once_with_the_way_out_and_computes_on(tmp_path, traced_early):
    @tf.function
    def inner(x):
        lv.log_scalars({"inner": x}, step=1)

    @tf.function(jit_compile=True)
    def step(x):
        inner(x)
        if lv.due(1):
            lv.log_tensors({"x": x}, step=1)
        return x + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if traced_early:
            step(tf.constant(1.0))
        with lv.Recorder(tmp_path):
            assert [step(tf.constant(x)).numpy() for x in (1.0, 2.0)] == [2, 3]
    (warning,) = [each for each in caught if each.category is lv.LayerViewWarning]
    assert "jit_compile=False" in str(warning.message)


def test_a_trace_from_outside_xla_fails_there_with_the_way_out():
    inner = tf.function(lambda x: lv.log_scalars({"x": x}, step=1))
    inner(tf.constant(1.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="tb_layerview_cannot_log_under_XLA"):
        tf.function(inner, jit_compile=True)(tf.constant(1.0))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: lv.log_scalars({"matrix": tf.ones([2, 3])}), "matrix"),
        (lambda: lv.log_scalars({"text": tf.constant("a")}), "text"),
        (lambda: lv.log_tensors({"a": {"b": tf.constant("a")}}), "a/b"),
        (lambda: lv.log_tensors({"a": tf.ones(2)}, kind="biases"), "kind"),
        (lambda: lv.due(tf.ones(2)), "step"),
    ],
)
def test_a_wrong_entry_is_named_at_the_trace(call, named):
    with pytest.raises(Exception, match=named) as raised:
        tf.function(call, autograph=False)()
    assert isinstance(raised.value, lv.LayerViewError)


def test_a_value_that_is_wrong_only_when_it_runs_warns_and_training_goes_on(tmp_path):
    step = tf.function(lambda s: lv.log_scalars({"loss": 1.0}, step=s))
    with lv.Recorder(tmp_path), pytest.warns(lv.LayerViewWarning, match="step must be"):
        step(tf.constant(-1))
        step(tf.constant(2))
    assert points(tmp_path) == {2: 1}


def test_a_constant_is_the_one_of_the_trace(tmp_path):
    array = np.ones(3)
    step = tf.function(lambda: lv.log_tensors({"array": array}, step=1)).get_concrete_function()
    array[:] = 7
    with lv.Recorder(tmp_path):
        step()
    assert lv.read_run(tmp_path).histograms("array").max.tolist() == [1]
