"""The parameters of one question to a route, checked as they are read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tb_layerview._core.errors import ArgumentError
from tb_layerview._core.limits import MAX_STEP
from tb_layerview._core.series import check_choice
from tb_layerview._runs.catalog import Catalog
from tb_layerview._runs.log import RunLog

MAX_QUERY_BYTES = 32 * 2**10
MAX_BATCH = 32


class RequestError(ArgumentError):
    """A request cannot be answered; `status` is the HTTP status that says so."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Query:
    given: Mapping[str, Any]
    catalog: Catalog | None
    """None for a saved page, which has its runs at hand."""
    log_named: Callable[[str], RunLog]

    @property
    def log(self) -> RunLog:
        """The run that the parameter `run` names."""
        return self.log_named(self.text("run"))

    def text(self, name: str, default: str | None = None) -> str:
        value = self.given.get(name, default)
        if value is None:
            raise RequestError(f"The parameter {name!r} is missing.")
        if not isinstance(value, str):
            raise RequestError(f"The parameter {name!r} must be text; got {value!r}.")
        return value

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """One of `choices`; the first if the parameter is absent."""
        return check_choice(self.text(name, choices[0]), choices, name)

    def flag(self, name: str) -> bool:
        return self.given.get(name) is True

    def integer(
        self, name: str, default: int | None = None, low: int = -MAX_STEP, high: int = MAX_STEP
    ) -> int:
        value = self.given.get(name, default)
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not low <= value <= high:
            raise RequestError(
                f"The parameter {name!r} must be a number from {low} to {high}; got {value!r}."
            )
        return int(value)

    @property
    def window(self) -> tuple[int, int]:
        """The first and last step on view."""
        first = self.integer("from", -MAX_STEP)
        return first, self.integer("to", MAX_STEP, low=first)


def batch_of(text: str | None) -> list[dict[str, Any]]:
    """The questions in the parameter `q` of a `_tab/` route."""
    try:
        batch = json.loads(text or "")
    except (ValueError, RecursionError):
        batch = None
    if not isinstance(batch, list) or not all(isinstance(question, dict) for question in batch):
        raise RequestError("The parameter 'q' must be a JSON list of objects.")
    if len(batch) > MAX_BATCH:
        raise RequestError(f"The request holds {len(batch):,} questions; the limit is {MAX_BATCH}.")
    return batch
