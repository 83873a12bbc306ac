"""The pictures of weights, for the layers' sections."""

from __future__ import annotations

import base64

from tb_layerview._core.kinds import WEIGHTS
from tb_layerview._core.limits import MAX_STEP
from tb_layerview._server.frames import Frame
from tb_layerview._server.query import Query


def pictured(query: Query) -> set[str]:
    """The paths of the run's weights that have pictures."""
    splits = list({key.split for key in query.log.series_keys if key.kind == WEIGHTS})
    pictures = query.catalog.pictures(query.text("run")) if splits else None
    return pictures.paths(splits) if pictures else set()


def picture(query: Query) -> Frame:
    pictures = query.catalog.pictures(query.log.name)
    where = query.text("path"), query.text("split", "train"), query.integer("step", MAX_STEP)
    found = pictures.nearest(*where) if pictures else None
    if found is None:
        return Frame()
    return Frame({"step": found.step, "limit": found.limit, "png": base64.b64encode(found.png).decode()})
