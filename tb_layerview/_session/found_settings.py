"""The settings that a callback finds by itself, made fit for a log that others will see."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from tb_layerview._session import arguments

_SECRET_NAME = re.compile(
    r"(^|[^a-z])(api|access|auth|secret)?(token|key|secret|passw(or)?d|credentials?)$", re.I
)
_SECRET_VALUE = re.compile(r"\b(hf_|sk-)[\w-]{16,}|://[^/\s]+@|[?&]\w*(token|key|sig\w*)=", re.I)
_LONGEST_SETTING = 2_000


def shareable(found: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as plain JSON, without secrets and without tables such as a model's 20,000 labels."""
    plain = _without_secrets(arguments.plain(found))
    return {name: value for name, value in plain.items() if len(json.dumps(value)) <= _LONGEST_SETTING}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {n: _without_secrets(x) for n, x in value.items() if not _is_secret(n, x)}
    if isinstance(value, list):
        return [_without_secrets(x) for x in value if not _is_secret("", x)]
    return value


def _is_secret(name: str, value: Any) -> bool:
    """A number such as `experts_per_token` is no secret."""
    if _SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)):
        return not isinstance(value, (int, float))
    return isinstance(value, str) and bool(_SECRET_VALUE.search(value))
