import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_loading_the_plugin_imports_neither_the_reader_nor_a_framework():
    program = """
import sys, types
from tb_layerview.plugin import LayerViewLoader
LayerViewLoader().load(types.SimpleNamespace(data_provider=None)).get_plugin_apps()
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "tb_layerview._server.tab" in modules
    assert not modules & {"tb_layerview._runs", "tb_layerview._record", "keras", "tensorflow", "torch", "jax"}
