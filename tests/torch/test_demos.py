import pytest

import tb_layerview as lv
from demo import gan, torch_loop

pytestmark = pytest.mark.slow


def test_the_pytorch_loop_learns_and_records_all_four_kinds(tmp_path):
    torch_loop.main(str(tmp_path), epochs=2)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == list(range(1, 93))
    assert run.scalars("accuracy", split="validation", view="epoch").values[-1] > 0.7
    assert all(run.histogram_paths(kind=kind) for kind in ("weights", "gradients", "updates", "activations"))


def test_the_gan_has_two_roots_and_four_splits(tmp_path):
    gan.main(str(tmp_path), epochs=1)
    (run,) = lv.read_runs(tmp_path).values()
    roots = [layer.path for layer in run.layers if "/" not in layer.path]
    assert roots == ["generator", "discriminator"]
    assert sorted(run.splits) == ["predict", "test", "train", "validation"]
    for root in roots:
        assert run.scalars(f"{root}/loss").steps.tolist() == list(range(1, 47))
        assert run.statistic("update_ratio", path=root).steps[:4].tolist() == [1, 2, 4, 8]
