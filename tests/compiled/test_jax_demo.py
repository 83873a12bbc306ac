import pytest

import tb_layerview as lv
from demo import jax_loop

pytestmark = pytest.mark.slow


def test_the_jax_loop_learns_and_logs_from_its_scan(tmp_path):
    jax_loop.main(str(tmp_path), epochs=2)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == list(range(1, 93))
    assert run.scalars("accuracy", split="validation", view="epoch").values[-1] > 0.7
    assert run.statistic("update_ratio", path="hidden").steps.tolist() == list(range(10, 91, 10))
