"""`within(path, folder)`: compare two paths as text, without looking at any disk."""

import ntpath
import posixpath
import re

_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\[^\\/?.][^\\/]*[\\/][^\\/]")


def within(path: str, folder: str) -> bool:
    """Return whether the path is the folder or lies below it. Raise ValueError unless both are absolute."""
    if bool(_WINDOWS.match(path)) != bool(_WINDOWS.match(folder)):  # /c/work may be C:\work.
        raise ValueError("only one of the paths is an absolute Windows path")
    parts = _parts(folder)
    return _parts(path)[: len(parts)] == parts


def _parts(path: str) -> list[str]:
    if "\0" in path:
        raise ValueError("a path has a NUL, at which some programs end it")
    if _WINDOWS.match(path):
        return _windows_parts(path)
    if not path.startswith("/"):
        raise ValueError("a path is not absolute")
    if "\\.." in path or "..\\" in path:
        raise ValueError("a path leads elsewhere on Windows")
    return [part for part in posixpath.normpath(path).split("/") if part]


def _windows_parts(path: str) -> list[str]:
    # Windows drops a name's final dots and spaces, reads a colon as a stream, and has short names such as PROGRA~1.
    for name in re.split(r"[\\/]", path[2:]):
        if name not in (".", "..") and re.search(r"[. ]$|:|~\d", name):
            raise ValueError("Windows may read a name as another")
    return [part for part in ntpath.normpath(path).lower().split("\\") if part]
