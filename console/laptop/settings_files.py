"""Change applications' files, and keep a record from which each change can be undone."""

import hashlib
import json
import os
import stat
import sys
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from console.laptop import Failure, Json, stored
from console.laptop.entries import Entry, JsonHook, WholeFile

RECORD = "changes.json"
_BOM = "\ufeff"
_KINDS = {kind.__name__: kind for kind in get_args(Entry)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class SettingsFile:
    """One file as it is now. Its methods raise Failure, or OSError, if it cannot be changed safely."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = self._read()
        self.text = (self._content or "").removeprefix(_BOM)
        self._bom = _BOM if (self._content or "").startswith(_BOM) else ""
        self._record: Json = stored.read(RECORD).get(str(path), {})

    def _read(self) -> str | None:
        try:
            return self.path.read_bytes().decode()
        except FileNotFoundError:
            return None
        except UnicodeDecodeError:
            raise Failure("it is not UTF-8") from None

    def recorded_entries(self) -> list[Entry]:
        found = []
        for kind, fields in self._record.get("entries", ()):
            found.append(_KINDS[kind](**fields | ({"keys": tuple(fields["keys"])} if "keys" in fields else {})))
        return found

    def with_entries(self, entries: list[Entry]) -> str:
        """Return the text with these entries, and without the ones that an earlier run added and this one does not."""
        text = self.text
        places = [_place(entry) for entry in entries]
        for entry in self.recorded_entries():
            if _place(entry) not in places:
                text = entry.remove(text, self._record["original"] or "")
        for entry in entries:
            text = entry.add(text)
        return text

    def without_entries(self) -> str | None:
        """Return the text without what `connect` added, or None if there would be no file."""
        if not self._record or self._content is None:
            return None if self._content is None else self.text
        original: str | None = self._record["original"]
        if _digest(self.text) == self._record["digest"]:
            return original
        text = self.text
        for entry in self.recorded_entries():
            text = entry.remove(text, original or "")
        return None if original is None and "".join(text.split()) in ("", "{}") else text

    def _without_unrecorded(self, entries: list[Entry]) -> str | None:
        """Return the text without what was added by a run whose record is lost, or None if there would be no file."""
        if self._content is None:
            return None
        text = self.text
        for entry in entries:
            is_ours = entry.places(text) if isinstance(entry, JsonHook) else entry.add(text) == text
            if is_ours or isinstance(entry, WholeFile):
                text = entry.remove(text, "")
        return None if self.text and not text and not self.path.is_symlink() else text

    def add(self, entries: list[Entry]) -> None:
        """Add the entries, and record them even if the file has them already."""
        text = self.with_entries(entries)
        if text != self.text:
            self._require_writable()
        record = {
            "original": self.without_entries() if self._record else self._without_unrecorded(entries),
            "digest": _digest(text),
            "entries": [(type(entry).__name__, asdict(entry)) for entry in entries],
            "folders": self._record.get("folders") or [str(f) for f in self.path.parents if not f.exists()],
        }
        self._save_record(record)  # first, so that a run that is cut short can be undone
        if text != self.text:
            self._write(text)

    def undo(self) -> None:
        text = self.without_entries()
        if text is None:
            self.path.resolve().unlink(missing_ok=True)
        elif text != self.text:
            self._require_writable()
            self._write(text)
        self._save_record(None)
        for folder in map(Path, self._record["folders"]):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def _require_writable(self) -> None:
        if self._content is not None and not (os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o200):
            raise Failure("it is read-only")

    def _write(self, text: str) -> None:
        if self._read() != self._content:
            raise Failure("another program has just changed it")
        real, content = self.path.resolve(), (self._bom + text).encode()
        if self._content is None:
            stored.write(str(real), content)
        elif (status := real.stat()).st_nlink > 1 or (status.st_uid, status.st_gid) != (os.getuid(), os.getgid()):
            real.write_bytes(content)  # A new file would lose its other names, or its owner.
        else:
            stored.write(str(real), content, stat.S_IMODE(status.st_mode))

    def _save_record(self, record: Json | None) -> None:
        records = stored.read(RECORD) | {str(self.path): record}
        stored.write(stored.path(RECORD), json.dumps({path: one for path, one in records.items() if one}).encode())


def _place(entry: Entry) -> object:
    """Return what tells an entry from the others in its file, whatever its value."""
    return getattr(entry, "keys", None) or getattr(entry, "event", None)


def report_left_alone(path: Path, error: Exception) -> None:
    sys.stdout.flush()
    cause = error.strerror if isinstance(error, OSError) else error
    print(f"  Left {path} alone: {cause}. Fix the file, and run this again.", file=sys.stderr)


def changed_paths() -> list[Path]:
    """Return the files that `connect` has changed, the last one first."""
    return [Path(path) for path in reversed(stored.read(RECORD))]
