import pytest

import tb_layerview as lv
from demo import hugging_face, lightning_module

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("demo", "arguments", "steps"), [(hugging_face, {"examples": 512}, 32), (lightning_module, {}, 92)]
)
def test_it_learns_and_records_all_four_kinds(tmp_path, demo, arguments, steps):
    demo.main(str(tmp_path), epochs=2, **arguments)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == list(range(1, steps + 1))
    assert run.scalars("accuracy", split="validation", view="epoch").values[-1] > 0.7
    assert all(run.histogram_paths(kind=kind) for kind in ("weights", "gradients", "updates", "activations"))
    assert lv.diagnose(run) == []
