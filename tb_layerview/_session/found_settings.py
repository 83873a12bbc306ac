"""The settings that a callback finds by itself, made fit for a log that others will see."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tb_layerview._core.secrets import without_secrets
from tb_layerview._session import arguments

_LONGEST_SETTING = 2_000


def shareable(found: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as plain JSON, without secrets and without tables such as a model's 20,000 labels."""
    plain = without_secrets(arguments.plain(found))
    return {name: value for name, value in plain.items() if len(json.dumps(value)) <= _LONGEST_SETTING}
