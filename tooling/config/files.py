"""Apply a configuration file, from the host or over HTTP."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tooling.config import apply, guards, sources, undone_edits
from tooling.config.apply import COMMAND_LINE, Report
from tooling.config.sources import Key
from tooling.config.undone_edits import UndoneEdit
from tooling.core import config_file, policy_tests
from tooling.core.config_file import ConfigFile
from tooling.core.config_validation import BadConfiguration
from tooling.core.errors import RequestError
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import ConfigSource, DeclaredEntry, Installation


class Options(NamedTuple):
    """How to apply a file."""

    dry_run: bool = False
    strict: bool = False  # Any warning refuses the file.
    version: int | None = None  # of the whole configuration, as the caller last saw it
    replaces: tuple[str, ...] = ()  # other sources or paths, whose entries count as this file's


@dataclass
class Applied:
    """What applying a file did, or would do."""

    report: Report
    undone: list[UndoneEdit] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # One stands for each undone edit too.
    notes: list[str] = field(default_factory=list)  # what the caller cannot act on yet, so `strict` lets it pass
    tests: int = 0  # how many policy tests passed


@contextlib.contextmanager
def faults_named_after(path: Path) -> Iterator[None]:
    """Start each fault with the file's name."""
    try:
        yield
    except BadConfiguration as error:
        raise BadConfiguration(f"{path}: {fault}" for fault in error.faults) from None


def apply_file(path: Path) -> Applied:
    """Apply a file of this host."""
    with faults_named_after(path):
        return apply_text(config_file.read(path), COMMAND_LINE, str(path.resolve()), Options())


def apply_text(text: str, actor: str, path: str, options: Options) -> Applied:
    """Apply a file's text, all or nothing.

    A file replaces the entries that it names, and removes those that it had and no longer has. Text with neither a
    source nor a path is no file, but a person's edit of the whole configuration.
    """
    file = config_file.parse(text)
    if path.startswith(ConfigSource.NAMED):
        raise RequestError(f"A path cannot start with {ConfigSource.NAMED}")
    if file.locked and not (file.source or path):
        raise BadConfiguration(['locked: it goes with a source; add source = "NAME"'])
    if options.replaces and not (file.source or path):
        raise BadConfiguration(['replaces: it goes with a source; add source = "NAME"'])
    with apply.changing(dry_run=options.dry_run, version=options.version) as before:
        if file.source or path:
            applied = _write_file(before, file, actor, path, options.replaces)
        else:
            applied = _write_whole(before, file, actor, removes=options.version is not None)
        applied.tests = policy_tests.require_passing(applied.report.after, file.tests)
        if applied.report.changes and not file.entries:
            applied.warnings.append("it has no entries, so it removes everything that it had")
        applied.warnings += applied.report.warnings
        applied.notes += applied.report.notes
        if options.strict and applied.warnings:
            raise BadConfiguration([*applied.warnings, "it was not applied, since in strict mode a warning fails"])
    return applied


def _folders(file: ConfigFile, declared: Mapping[Key, DeclaredEntry], host_path: str) -> dict[Key, str]:
    """Return the folder that each entry's relative paths start at.

    Text that came over HTTP has no folder on this host. Each entry keeps the one that it had, and so can be unchanged.
    """
    if host_path:
        return dict.fromkeys(file.entries, str(Path(host_path).parent))
    return {key: declared[key].folder if key in declared else "" for key in file.entries}


def _anchored(file: ConfigFile, folders: Mapping[Key, str]) -> apply.Edits:
    return {
        key: config_file.anchored(key[0], entry, Path(folders[key])) if folders[key] else entry
        for key, entry in file.entries.items()
    }


def _write_file(before: ConfigSnapshot, file: ConfigFile, actor: str, path: str, replaces: tuple[str, ...]) -> Applied:
    """Write a file's entries, and record that they are its own and which edits that undoes."""
    origin = sources.origin_of(file, path)
    # A file that gains a source was known by its path.
    own = {origin, path, *(sources.find(other).origin for other in replaces)}
    declared, rows = sources.declared_entries(), sources.stored_entries()
    removed = [key for key, entry in declared.items() if entry.source_id in own and key not in file.entries]
    # A lock does not hold against its own file, which may be gaining a source.
    ConfigSource.objects.filter(origin=path).update(locked=False)
    if actor != COMMAND_LINE:  # Taking an entry over, even unchanged, would lift its lock.
        for kind, name in (key for key in file.entries if key in declared and declared[key].source_id != origin):
            guards.require_unlocked(kind, name, origin)
    folders = _folders(file, declared, path if actor == COMMAND_LINE else "")
    edits = {**dict.fromkeys(removed), **_anchored(file, folders)}
    report = apply.write_edits(before, edits, actor, origin=origin)
    applied = Applied(report, warnings=list(sources.takeover_warnings(declared, file, own)))
    for change in report.changes:
        key = change.kind, change.name
        if undone := undone_edits.find(change, rows.get(key), declared.get(key)):
            undone_edits.record(undone, actor, origin)
            applied.undone.append(undone)
            applied.warnings += undone.sentences()
    sources.declare(file, path, actor, folders, removed)
    _clear_startup_fault(path, own)
    return applied


def _clear_startup_fault(path: str, own: set[str]) -> None:
    """Forget that `serve --config` refused a file, if the one that was just applied is that file or its successor."""
    fault = Installation.objects.values_list("config_fault", flat=True).get()
    if fault and (fault["path"] == path or fault["origin"] in own):
        Installation.objects.update(config_fault=None)
        if fault.get("digest"):  # A restart on the refused file must not roll this deploy back.
            started = {"started_digest": fault["digest"], "started_path": fault["path"]}
            ConfigSource.objects.filter(origin=fault["origin"]).update(**started)


def _write_whole(before: ConfigSnapshot, file: ConfigFile, actor: str, *, removes: bool) -> Applied:
    """Write an edited copy of the whole configuration. Each entry stays with its file."""
    unnamed = [key for key in sources.stored_entries() if key not in file.entries]
    edits = _anchored(file, _folders(file, sources.declared_entries(), ""))
    applied = Applied(apply.write_edits(before, {**dict.fromkeys(unnamed if removes else ()), **edits}, actor))
    if unnamed and not removes:
        applied.notes.append(
            f"these entries are not in the text, and were kept: {sources.table_names(unnamed)}. "
            "To remove what is left out, send the version that GET /config gave, or give the file a source"
        )
    applied.notes += sources.overwrite_warnings(applied.report.changes)
    return applied
