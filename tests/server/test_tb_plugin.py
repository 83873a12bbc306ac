import subprocess
import sys
import threading
import types

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import tb_layerview as lv
from tb_layerview.plugin import LayerViewLoader

pytestmark = pytest.mark.slow


def test_loading_the_plugin_imports_neither_the_reader_nor_a_framework():
    program = """
import sys, types
from tb_layerview.plugin import LayerViewLoader
LayerViewLoader().load(types.SimpleNamespace(data_provider=None)).get_plugin_apps()
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "tb_layerview._server.tb_plugin" in modules
    assert not modules & {
        "tb_layerview._runs",
        "tb_layerview._recorder",
        "keras",
        "tensorflow",
        "torch",
        "jax",
    }


def test_only_the_run_that_the_tab_starts_with_is_read_unasked(tmp_path):
    for name in ("run_2", "run_10", "run_9"):
        with lv.Recorder(tmp_path / name) as recorder:
            recorder.log_tensors({"w": [1.0]}, kind="gradients")
    events = EventMultiplexer(tensor_size_guidance={"layerview": 0}).AddRunsFromDirectory(str(tmp_path))
    provider, read = MultiplexerDataProvider(events.Reload(), str(tmp_path)), set()

    def read_tensors(*args, run_tag_filter, real=provider.read_tensors, **kwargs):
        read.update(run.partition("/")[0] for run in run_tag_filter.runs)
        return real(*args, run_tag_filter=run_tag_filter, **kwargs)

    provider.read_tensors = read_tensors
    LayerViewLoader().load(types.SimpleNamespace(data_provider=provider))
    for thread in threading.enumerate():
        if thread.name == "tb-layerview preparing":
            thread.join()

    assert read == {"run_10"}
