"""TensorBoard's entry point. A failed import here would stop all of TensorBoard, so ours wait for `load`."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorboard.plugins import base_plugin

__all__ = ["LayerViewLoader"]


class LayerViewLoader(base_plugin.TBLoader):  # type: ignore[misc]
    """Loads the Layers tab."""

    def fix_flags(self, flags: Any) -> None:
        # Zero turns TensorBoard's sampling off for our records; the user's own setting wins.
        flags.samples_per_plugin = {"layerview": 0, **(flags.samples_per_plugin or {})}
        scheme, remote, _ = (flags.logdir or "").partition("://")
        if remote:
            # TensorBoard would list the directory once, and never see a live run's later files.
            with contextlib.suppress(ImportError):
                from fsspec.config import conf

                conf.setdefault(scheme, {}).setdefault("use_listings_cache", False)

    def load(self, context: Any) -> Any:
        # TensorBoard logs an error from here and carries on without the tab.
        from tb_layerview._server.tb_plugin import LayersPlugin

        return LayersPlugin(context)
