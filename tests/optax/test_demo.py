import pytest

import tb_layerview as lv
from demo import flax_optax

pytestmark = pytest.mark.slow


def test_it_learns_and_its_layers_are_in_order(tmp_path):
    flax_optax.main(str(tmp_path), epochs=2)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == list(range(1, 93))
    assert run.scalars("accuracy", split="validation", view="epoch").values[-1] > 0.7
    assert [layer.path for layer in run.layers] == [
        "Dense_0",
        "LayerNorm_0",
        "Dense_1",
        "LayerNorm_1",
        "head",
    ]
    assert lv.diagnose(run) == []
