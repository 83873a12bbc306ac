"""The plugin as TensorBoard sees it. Whatever is slow to import waits until TensorBoard has started."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin

from tb_layerview._events.metadata import PLUGIN_NAME

if TYPE_CHECKING:
    from tb_layerview._server.routes import Routes

Application = Callable[[Any, Any], Iterable[bytes]]

_PREPARING_PAUSE = 0.25
_PREPARING_TRIES = 120


class LayersPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider
        self._logdir = getattr(context, "logdir", None) or ""
        self._spec = getattr(getattr(context, "flags", None), "logdir_spec", None) or ""
        self._application: Routes | None = None
        self._lock = threading.Lock()
        self._asked = threading.Event()
        if self._provider is not None:
            threading.Thread(target=self._prepare, name="tb-layerview preparing", daemon=True).start()

    def is_active(self) -> bool:
        # TensorBoard activates the tab by itself where there are records under our name. Claiming
        # stock logs too could make this the tab that opens; it serves them when it is chosen.
        return False

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", tab_name="Layers")

    def get_plugin_apps(self) -> dict[str, Application]:
        return {"/*": self._serve}

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        self._asked.set()
        return self._routes()(environ, start_response)

    def _routes(self) -> Routes:
        with self._lock:
            if self._application is None:
                from tb_layerview._server.routes import Routes

                self._application = Routes(self._provider, self._logdir, self._spec)
            return self._application

    def _prepare(self) -> None:
        """Decodes the run that the tab opens with, while the browser is still on its way."""
        for _ in range(_PREPARING_TRIES):
            if self._asked.wait(_PREPARING_PAUSE):
                return
            listed = self._provider.list_plugins(RequestContext(), experiment_id="")
            if PLUGIN_NAME in listed and self._routes().prepare():
                return
