import pytest

import tb_layerview as lv
from demo import bayesian_network, eight_schools, variational

pytestmark = pytest.mark.slow


def test_the_centred_schools_diverge_and_the_non_centred_hardly_do(tmp_path):
    eight_schools.main(str(tmp_path))
    shares = {name: run.sampler_stats("diverging").mean() for name, run in lv.read_runs(tmp_path).items()}
    assert shares["centred"] > 0.005 > shares["non_centred"]


def test_the_sampled_network_reads_layer_by_layer(tmp_path):
    bayesian_network.main(str(tmp_path), draws=20, warmup=20)
    run = lv.read_run(tmp_path)
    assert [(layer.path, layer.params) for layer in run.layers] == [("dense_1", 16), ("dense_2", 9)]
    assert run.draws("dense_1/kernel").shape == (4, 20, 1, 8)


def test_the_variational_fit_learns_and_reads_layer_by_layer(tmp_path):
    variational.main(str(tmp_path), steps=60)
    run = lv.read_run(tmp_path)
    assert [layer.path for layer in run.layers] == ["dense_1", "dense_2"]
    assert run.scalars("loss").values[-1] < run.scalars("loss").values[0] / 2
