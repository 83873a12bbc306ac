"""Event files being read."""

from __future__ import annotations

from collections.abc import Iterator

from tb_layerview._core.secrets import scrubbed
from tb_layerview._events import framing
from tb_layerview._events.storage import Location


class Scan:
    """Yields a file's sound records, and then knows what was wrong with the rest."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self.sound = 0
        self.damage: list[framing.Damage] = []
        self.error: OSError | None = None

    def __iter__(self) -> Iterator[framing.Frame]:
        try:
            with self._location.open() as file:
                for item in framing.scan(file):
                    if isinstance(item, framing.Damage):
                        self.damage.append(item)
                    else:
                        self.sound += 1
                        yield item
        except OSError as error:
            self.error = error

    @property
    def fault(self) -> str | None:
        """What is wrong with the file, to follow its name."""
        if self.error:
            return f"cannot be read: {scrubbed(str(self.error.strerror or self.error))}"
        if not self.sound:
            return "is not an event file, or is damaged throughout" if self.damage else "is empty"
        if broken := [part for part in self.damage if not part.at_end]:
            lost = sum(part.length for part in broken)
            return f"is damaged at byte {broken[0].offset:,}; {lost:,} bytes were skipped"
        if self.damage:
            return "ends in the middle of a record: its writer was killed, or is still writing"
        return None
