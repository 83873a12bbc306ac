"""Locations on a local disk or, through fsspec, in remote storage."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
import stat
import sys
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from tb_layerview._core.errors import ArgumentError, ArgumentTypeError, StorageError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_FILE_URL = re.compile(r"file://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_REFUSALS = {
    getattr(errno, name)
    for name in ("EPERM", "EACCES", "ENOTSUP", "EOPNOTSUPP", "ENOSYS", "EINVAL", "EEXIST", "ESPIPE", "EXDEV")
}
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
    path = path_in(os.fsdecode(where), windows=os.name == "nt")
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


def path_in(url: str, *, windows: bool) -> str:
    """The path that a file URL names. Any other text is left as it is."""
    match = _FILE_URL.fullmatch(url)
    if match is None:
        return url
    host, path = match[1], urllib.parse.unquote(match[2], errors="surrogateescape")
    if host.lower() in ("", "localhost"):
        return path[1:] if windows and re.match(r"/[A-Za-z]:", path) else path
    # "file://logs/run" and "file://C:/logs" are common, and name no host.
    is_share = windows and not re.match(r"[A-Za-z]:|\.|~", host)
    return f"//{host}{path}" if is_share else host + path


def is_refusal(error: OSError, file: Location) -> bool:
    """Whether the file system does not do such a thing at all, as a mounted bucket does not append."""
    if error.errno == errno.EACCES:
        # Unless the file itself has been made read-only.
        with contextlib.suppress(OSError):
            return bool(os.stat(file.path).st_mode & stat.S_IWUSR)
    return error.errno in _REFUSALS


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

    def walk(self, unreadable: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
        """Each directory from here down, as a relative path with "/", and its files' names.

        Those that cannot be listed are put in `unreadable`, with the cause.
        """

        def relative(path: str) -> str:
            return os.path.relpath(path, self.path).replace(os.sep, "/")

        def failed(error: OSError) -> None:
            if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
                unreadable[relative(error.filename)] = str(error.strerror)

        above: dict[str, tuple[str, ...]] = {self.path: ()}
        for root, directories, files in os.walk(self.path, onerror=failed, followlinks=True):
            real, outer = os.path.realpath(root), above.pop(root)
            # Only a loop is cut. A link such as "latest" is listed beside its target, as in TensorBoard.
            if real in outer:
                directories.clear()
                continue
            directories.sort()
            above.update((os.path.join(root, name), (*outer, real)) for name in directories)
            yield relative(root), sorted(files)

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def write(self, data: bytes) -> None:
        """Replaces the file's content in one step, so that a kill leaves the old or the new.

        A folder that cannot rename gets it in two.
        """
        directory, name = os.path.split(self.path)
        os.makedirs(directory, exist_ok=True)
        temporary = os.path.join(directory, f".{name}.{secrets.token_hex(4)}.tmp")
        try:
            with open(temporary, "wb") as file:
                file.write(data)
            try:
                os.replace(temporary, self.path)
            except OSError as error:
                # On Windows, EACCES is no refusal to rename: it means that a reader has the file open.
                if error.errno not in _REFUSALS - {errno.EACCES}:
                    raise
                with contextlib.suppress(FileNotFoundError):
                    os.remove(self.path)
                with open(self.path, "wb") as file:
                    file.write(data)
        finally:
            with contextlib.suppress(OSError):
                os.remove(temporary)

    def move(self, target: Location) -> None:
        """Renames a directory of files."""
        try:
            os.rename(self.path, target.path)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            for name in self.files():
                (target / name).write((self / name).read())
            shutil.rmtree(self.path)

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

    def walk(self, unreadable: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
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
