"""The plugin as TensorBoard sees it. Whatever is slow to import waits for the first request."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from tensorboard.plugins import base_plugin

from tb_layerview._events.metadata import PLUGIN_NAME

__all__ = ["LayersPlugin"]

Application = Callable[[Any, Any], Iterable[bytes]]


class LayersPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider
        self._application: Application | None = None
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        # TensorBoard activates the tab by itself where there are records under our name. Claiming
        # stock logs too could make this the tab that opens; it serves them when it is chosen.
        return False

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", tab_name="Layers")

    def get_plugin_apps(self) -> dict[str, Application]:
        return {"/*": self._serve}

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        with self._lock:
            if self._application is None:
                from tb_layerview._server.routes import Routes

                self._application = Routes(self._provider)
        return self._application(environ, start_response)
