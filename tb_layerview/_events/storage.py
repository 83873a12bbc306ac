"""Locations on a local disk or, through fsspec, in remote storage."""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from tb_layerview._core.errors import ArgumentError, ArgumentTypeError, StorageError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_CLIENT_ERRORS = (
    ("botocore.exceptions", "BotoCoreError"),
    ("botocore.exceptions", "ClientError"),
    ("aiohttp", "ClientError"),
    ("gcsfs.retry", "HttpError"),
)


def locate(where: object, argument: str = "log_dir") -> Location:
    """The location that a user names. It stays the same if the process changes directory."""
    if not isinstance(where, (str, os.PathLike)):
        raise ArgumentTypeError(f"{argument} must be a path or a URL, not {type(where).__name__}.")
    path = os.fsdecode(where).removeprefix("file://")
    if not path or "\0" in path:
        raise ArgumentError(f"{argument} must name a directory, such as 'logs/run1'; got {path!r}.")
    if not _SCHEME.match(path):
        return Location(os.path.abspath(os.path.expanduser(path)))
    try:
        import fsspec

        filesystem, path = fsspec.core.url_to_fs(path, use_listings_cache=False)
    except ImportError as error:
        raise StorageError(
            f"{where} needs fsspec and its driver for that scheme (the extra 'remote'): {error}"
        ) from error
    except ValueError as error:
        raise ArgumentError(f"{argument} {where!r} cannot be opened: {error}") from error
    return RemoteLocation(path.rstrip("/"), filesystem)


@dataclass(frozen=True)
class Location:
    """A local file or directory. Failures raise OSError."""

    path: str
    filesystem: Any = None

    appendable = True

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Location:
        return type(self)(f"{self.path.rstrip('/')}/{name}", self.filesystem) if name != "." else self

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def is_directory(self) -> bool:
        return os.path.isdir(self.path)

    def directories(self) -> list[str]:
        """The names of the directories in this one; none if it does not exist."""
        return sorted(name for name, is_directory in self._entries() if is_directory)

    def files(self) -> list[str]:
        return sorted(name for name, is_directory in self._entries() if not is_directory)

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        """Each directory from here down, as a relative path with "/", and its files' names."""
        above: dict[str, tuple[str, ...]] = {self.path: ()}
        for root, directories, files in os.walk(self.path, followlinks=True):
            real, outer = os.path.realpath(root), above.pop(root)
            # Only a loop is cut. A link such as "latest" is listed beside its target, as in TensorBoard.
            if real in outer:
                directories.clear()
                continue
            directories.sort()
            above.update((os.path.join(root, name), (*outer, real)) for name in directories)
            yield os.path.relpath(root, self.path).replace(os.sep, "/"), sorted(files)

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def write(self, data: bytes) -> None:
        """Replaces the file's content in one step, so that a kill leaves the old or the new."""
        directory, name = os.path.split(self.path)
        os.makedirs(directory, exist_ok=True)
        temporary = os.path.join(directory, f".{name}.{secrets.token_hex(4)}.tmp")
        try:
            with open(temporary, "wb") as file:
                file.write(data)
            os.replace(temporary, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(temporary)
            raise

    def move(self, target: Location) -> None:
        """Renames a directory of files."""
        os.rename(self.path, target.path)

    def _entries(self) -> list[tuple[str, bool]]:
        try:
            with os.scandir(self.path) as entries:
                return [(entry.name, entry.is_dir()) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []


class RemoteLocation(Location):
    """An object, or a prefix of objects, in a store that cannot append."""

    appendable = False

    def __str__(self) -> str:
        return str(self.filesystem.unstrip_protocol(self.path))

    def is_directory(self) -> bool:
        # The drivers' own `isdir` answers False when the credentials or the network fail.
        return bool(self._entries())

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        found: dict[str, list[str]] = {}
        with self._failures():
            paths = sorted(self.filesystem.find(self.path))
        for path in paths:
            directory, _, name = path[len(self.path) + 1 :].rpartition("/")
            found.setdefault(directory or ".", []).append(name)
        yield from found.items()

    def open(self) -> IO[bytes]:
        """The object is fetched whole, in one request."""
        with self._failures():
            return io.BytesIO(self.filesystem.cat_file(self.path))

    def make_directory(self) -> None:
        """Object stores have none, and `write` makes them where they are needed."""

    def write(self, data: bytes) -> None:
        with self._failures():
            try:
                self.filesystem.pipe_file(self.path, data)
            except FileNotFoundError:
                # `makedirs` would create a misspelt bucket.
                if not self.filesystem.exists(self.path[: self.path.find("/", 1)]):
                    raise
                self.filesystem.makedirs(self.path.rpartition("/")[0], exist_ok=True)
                self.filesystem.pipe_file(self.path, data)

    def move(self, target: Location) -> None:
        for name in self.files():
            (target / name).write((self / name).read())
        with self._failures():
            self.filesystem.rm(self.path, recursive=True)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        """Some drivers let their clients' errors through, which are no OSError."""
        loaded = [getattr(sys.modules.get(module), name, None) for module, name in _CLIENT_ERRORS]
        try:
            yield
        except tuple(cls for cls in loaded if cls) as error:
            raise StorageError(f"{self} cannot be reached: {error}") from error

    def _entries(self) -> list[tuple[str, bool]]:
        try:
            with self._failures():
                entries = self.filesystem.ls(self.path, detail=True)
        except FileNotFoundError:
            return []
        return [(e["name"].rstrip("/").rpartition("/")[2], e["type"] == "directory") for e in entries]
