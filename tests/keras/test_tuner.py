import keras_tuner
import pytest

import tb_layerview as lv
from tb_layerview._cli.main import main
from tb_layerview.keras import LayerView
from tests.keras.models import data, mlp

pytestmark = pytest.mark.slow


@pytest.mark.any_backend
def test_each_trial_is_a_run_that_the_report_names(tmp_path, capsys):
    def build(choices):
        choices.Choice("width", [4, 8])
        return mlp()

    tuner = keras_tuner.GridSearch(build, "loss", directory=tmp_path / "tuner")
    tuner.search(*data(), callbacks=[LayerView(tmp_path / "sweep", histogram_freq=None)], verbose=0)
    assert [run.config["width"] for run in lv.read_runs(tmp_path / "sweep").values()] == [4, 8]
    main(["report", str(tmp_path / "sweep")])
    titles = [line.split(",")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("Run ")]
    assert titles == ["Run sweep · trial 0000", "Run sweep · trial 0001"]
