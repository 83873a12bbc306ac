"""The files of static/. Only those listed here are served, so no path can lead elsewhere."""

from __future__ import annotations

from pathlib import Path

from tb_layerview._core.errors import unknown_name

_ROOT = Path(__file__).parent.parent / "static"

# Not `mimetypes`: on Windows it asks the registry, which may call JavaScript plain text.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
FILES = sorted(path.relative_to(_ROOT).as_posix() for path in _ROOT.rglob("*") if path.suffix in _MEDIA_TYPES)


def read(name: str) -> tuple[bytes, str]:
    """A file's content and media type."""
    if name not in FILES:
        raise unknown_name("static file", name, FILES)
    return (_ROOT / name).read_bytes(), _MEDIA_TYPES[Path(name).suffix]
