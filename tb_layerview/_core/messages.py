"""What a training process says to its user: log records and warnings. Neither can raise into training."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings

from tb_layerview._core.errors import LayerViewWarning
from tb_layerview._core.secrets import scrubbed

LOGGER = logging.getLogger("tb_layerview")


class _UntilConfigured(logging.Handler):
    """Writes to standard error, unless a handler of the user's gets the record."""

    def emit(self, record: logging.LogRecord) -> None:
        above = LOGGER.propagate and logging.root.handlers
        if LOGGER.handlers == [self] and not above and sys.stderr is not None:
            sys.stderr.write(f"tb-layerview: {record.getMessage()}\n")
            sys.stderr.flush()


LOGGER.addHandler(_UntilConfigured())
if LOGGER.level == logging.NOTSET:
    LOGGER.setLevel(logging.INFO)


def log(message: str, level: int = logging.INFO) -> None:
    """Names in the message are the user's text, and must not steer a terminal."""
    with _stream_may_fail():
        LOGGER.log(level, "%s", "".join(c if c.isprintable() else repr(c)[1:-1] for c in scrubbed(message)))


def warn(message: str, stacklevel: int = 1) -> None:
    """Raises only where the user has made warnings errors."""
    with _stream_may_fail():
        warnings.warn(f"tb-layerview: {scrubbed(message)}", LayerViewWarning, stacklevel=stacklevel + 1)


def _stream_may_fail() -> contextlib.AbstractContextManager[None]:
    """A closed stream, or one that cannot encode a name, raises ValueError."""
    return contextlib.suppress(OSError, ValueError)
