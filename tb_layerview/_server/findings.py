"""The route `findings`."""

from __future__ import annotations

import weakref
from typing import Any

from tb_layerview._health.diagnosis import findings_of
from tb_layerview._health.finding import Finding
from tb_layerview._runs.log import RunLog
from tb_layerview._server.query import Query

# A run's log is the same object until more is written, so a finished run is diagnosed once.
_known: weakref.WeakKeyDictionary[RunLog, list[Finding]] = weakref.WeakKeyDictionary()


def findings(query: Query) -> dict[str, Any]:
    log = query.log
    if log not in _known:
        _known[log] = findings_of(log)
    return {"run": log.name, "findings": _known[log]}
