"""Keep track of which file each entry belongs to, and of what that file said."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import tomli_w
from django.db.models import QuerySet
from django.utils import timezone

from tooling.core import config_changes
from tooling.core.config_file import ConfigFile
from tooling.core.errors import NotFound
from tooling.ledger import events
from tooling.models import ENTRIES, ConfigEntry, ConfigSource, DeclaredEntry
from tooling.runtime import encryption

Key = tuple[str, str]  # an entry's kind and name


def origin_of(file: ConfigFile, path: str) -> str:
    """Return a file's identity: its source or, if it has none, its path."""
    return f"{ConfigSource.NAMED}{file.source}" if file.source else path


def find(name_or_path: str) -> ConfigSource:
    """Return the source that has this name, or the file without one that was applied from this path."""
    origins = (f"{ConfigSource.NAMED}{name_or_path}", name_or_path)
    if source := ConfigSource.objects.filter(origin__in=origins).first():
        return source
    raise NotFound(f"No entry belongs to {name_or_path}. Give a source's name, or the whole path that `apply` printed.")


def digest(file: ConfigFile) -> str:
    """Hash what a file means, whatever its comments and layout. The hash is keyed, since a file may hold secrets."""
    meaning = json.dumps([file.locked, sorted(file.entries.items())], sort_keys=True, default=repr)
    return encryption.mac("source", meaning.encode())


def in_force() -> QuerySet[ConfigSource]:
    """Return the files that have entries."""
    return ConfigSource.objects.exclude(entries=None).order_by("origin")


def declared_entries() -> dict[Key, DeclaredEntry]:
    """Return every entry that belongs to a file."""
    return {(entry.kind, entry.name): entry for entry in DeclaredEntry.objects.select_related("source")}


def stored_entries() -> dict[Key, ConfigEntry]:
    """Return every entry of the configuration."""
    columns = ("spec", "version", "changed_by", "changed_at")
    return {(kind, row.name): row for kind, model in ENTRIES.items() for row in model.objects.only(*columns)}


def declare(file: ConfigFile, path: str, actor: str, folders: Mapping[Key, str], removed: list[Key]) -> None:
    """Record that the file's entries, as they are stored now, are its own."""
    origin, content = origin_of(file, path), digest(file)
    if not ConfigSource.objects.filter(origin=origin, digest=content).exists():
        data = {"origin": origin, "path": path, "locked": file.locked, "entries": len(file.entries)}
        events.record("config.applied", data, actor=actor)
    values = {"path": path, "locked": file.locked, "digest": content, "applied_by": actor, "applied_at": timezone.now()}
    ConfigSource.objects.update_or_create(origin=origin, defaults=values)
    for kind, name in removed:
        DeclaredEntry.objects.filter(kind=kind, name=name).delete()
    rows = stored_entries()
    DeclaredEntry.objects.bulk_create(
        (
            DeclaredEntry(
                kind=key[0],
                name=key[1],
                source_id=origin,
                spec=rows[key].spec,
                version=rows[key].version,
                folder=folder,
            )
            for key, folder in folders.items()
        ),
        update_conflicts=True,
        unique_fields=["kind", "name"],
        update_fields=["source", "spec", "version", "folder"],
    )
    # The file that the server started with is remembered, or a restart would apply it again over this one.
    ConfigSource.objects.filter(entries=None, started_digest="").exclude(origin=origin).delete()


def takeover_warnings(declared: Mapping[Key, DeclaredEntry], file: ConfigFile, own: set[str]) -> Iterator[str]:
    """Yield a warning for each other file that loses entries to this one, if it has a source or keeps any."""
    by_source: dict[ConfigSource, list[Key]] = defaultdict(list)
    for key, entry in declared.items():
        if entry.source_id not in own:
            by_source[entry.source].append(key)
    for source, keys in by_source.items():
        taken = [key for key in keys if key in file.entries]
        left = [key for key in keys if key not in file.entries]
        if taken and left:
            advice = "" if file.source else 'With source = "NAME" at its top, a file\'s path would not matter. '
            yield (
                f"this file takes over entries from {source.title}, and leaves these in force: {table_names(left)}. "
                f"{advice}To remove them, apply it again with --replaces {shlex.quote(source.name or source.origin)}"
            )
        elif taken and source.name:
            yield f"this file takes over entries from {source.title}: {table_names(taken)}"


def overwrite_warnings(changes: list[config_changes.Change]) -> list[str]:
    """Return a warning for each file whose next `apply` would undo some of these changes."""
    changed = {(change.kind, change.name): change.after for change in changes}
    declared = DeclaredEntry.objects.filter(name__in=[name for _, name in changed]).select_related("source")
    titles = {
        entry.source.title
        for entry in declared
        if config_changes.differ(entry.kind, entry.spec, changed.get((entry.kind, entry.name), entry.spec))
    }
    return [
        f"The next `toolcrib apply` of {title} will overwrite this, so change that file too."
        for title in sorted(titles)
    ]


def table_names(keys: list[Key]) -> str:
    """Name entries as a file's tables do."""
    return ", ".join(f"[{kind}.{name}]" for kind, name in keys)


class Difference(NamedTuple):
    """An entry that is not as its file says."""

    declared: DeclaredEntry
    row: ConfigEntry | None  # None if it was removed

    @property
    def change(self) -> config_changes.Change:
        """The change to commit to the file."""
        declared = self.declared
        return config_changes.Change(declared.kind, declared.name, declared.spec, self.row.spec if self.row else None)

    @property
    def toml(self) -> str:
        """The entry as its file should state it, or "" if it was removed."""
        return tomli_w.dumps({self.declared.kind: {self.declared.name: self.row.spec}}) if self.row else ""


def difference(declared: DeclaredEntry, row: ConfigEntry | None) -> Difference | None:
    """Return how an entry differs from its file, if it does."""
    differs = config_changes.differ(declared.kind, declared.spec, row.spec if row else None)
    return Difference(declared, row) if differs else None


def differences() -> list[Difference]:
    """Return every entry that differs from its file."""
    declared = declared_entries()
    rows = stored_entries() if declared else {}
    return list(filter(None, (difference(entry, rows.get(key)) for key, entry in declared.items())))
