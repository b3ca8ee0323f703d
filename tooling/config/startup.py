"""Apply the file that `serve --config` names. A restart is no edit, and a bad file stops no working gateway."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.utils import timezone

from tooling.config import apply, files, snapshot_store, sources
from tooling.config.files import Applied
from tooling.core import config_file, config_validation, hash_chain, secret_detection
from tooling.core.config_file import ConfigFile
from tooling.core.config_schema import REFERENCE
from tooling.core.errors import RequestError
from tooling.ledger import events
from tooling.models import ENTRIES, ConfigSource, DeclaredEntry, Installation


class StartedWithoutFile(Exception):
    """The file could not be applied, so the stored configuration stays in force."""


def apply_if_changed(path: Path) -> Applied | None:
    """Apply the file, unless it is as it was when it was last applied or last started with. Then return None."""
    origin = location = str(path.resolve())
    digest = ""
    try:
        with files.faults_named_after(path):
            text = config_file.read(path)
            file = config_file.parse(text)
            origin, digest = sources.origin_of(file, location), sources.digest(file)
            source = ConfigSource.objects.filter(origin=origin).first()
            if source and _is_unchanged(source, file):
                applied = _follow_move(source, file, location)
            else:
                applied = files.apply_text(text, apply.COMMAND_LINE, location, files.Options())
    except RequestError as error:
        if not any(model.objects.exists() for model in ENTRIES.values()):
            raise
        _record_fault({"path": location, "origin": origin, "digest": digest, "error": str(error)})
        raise StartedWithoutFile(str(error)) from None
    with snapshot_store.config_transaction():
        # Only the latest start counts: going back to an earlier file is a rollback, and no restart.
        ConfigSource.objects.exclude(origin=origin).update(started_digest="", started_path="")
        ConfigSource.objects.filter(origin=origin).update(started_digest=digest, started_path=location)
    clear_fault()
    return applied


def _is_unchanged(source: ConfigSource, file: ConfigFile) -> bool:
    """Return whether the file has been applied already.

    `started_digest` covers a later deploy by other means, which a restart on the older file must not roll back.
    """
    if sources.digest(file) == source.started_digest:
        return True
    declared = {(entry.kind, entry.name): entry for entry in source.entries.all()}
    if declared.keys() != file.entries.keys():  # The file has changed, or another has taken some of its entries over.
        return False
    if source.digest:
        return sources.digest(file) == source.digest
    # The first release kept no digest, so the entries themselves are compared.
    if file.locked:
        return False
    secrets = snapshot_store.get_fresh().secrets
    for (kind, name), written in file.entries.items():
        entry = config_file.anchored(kind, written, Path(declared[kind, name].folder))
        if any(config_validation.shape_faults(kind, name, entry)):
            return False
        spec, literals = secret_detection.extract(kind, name, entry)
        # That release also took more values for secrets, such as every header's.
        if _revealed(spec, {**secrets, **literals}) != _revealed(declared[kind, name].spec, secrets):
            return False
    return True


def _revealed(value: Any, secrets: Mapping[str, str]) -> Any:
    """Return part of an entry, with each known secret's value in place of its reference."""
    if isinstance(value, dict):
        return {key: _revealed(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_revealed(item, secrets) for item in value]
    if isinstance(value, str):
        return REFERENCE.sub(lambda found: secrets.get(found["secret"] or "", found[0]), value)
    return value


def _follow_move(source: ConfigSource, file: ConfigFile, location: str) -> Applied | None:
    """Point an unchanged file's relative paths at the folder where it now lies. Nobody can have edited those."""
    if location == source.started_path or sources.digest(file) != source.digest:
        return None  # If the entries point elsewhere, a later deploy by other means put them there.
    folder = Path(location).parent
    moved = {}
    for declared in source.entries.exclude(folder=str(folder)):
        written = file.entries.get((declared.kind, declared.name), {})
        entry = config_file.anchored(declared.kind, written, folder)
        if entry != written:
            moved[declared.kind, declared.name] = entry
    if not moved:
        return None
    with apply.changing() as before:
        report = apply.write_edits(before, moved, apply.COMMAND_LINE, origin=source.origin)
        for kind, name in moved:
            values = ENTRIES[kind].objects.values("spec", "version").get(name=name)
            DeclaredEntry.objects.filter(kind=kind, name=name).update(folder=str(folder), **values)
        ConfigSource.objects.filter(origin=source.origin).update(path=location)
    return Applied(report)


def _record_fault(fault: dict[str, str]) -> None:
    with snapshot_store.config_transaction():
        Installation.objects.update(config_fault=fault | {"at": hash_chain.iso_time(timezone.now())})
        events.record("config.refused", {"path": fault["path"], "detail": fault["error"]}, actor=apply.COMMAND_LINE)


def clear_fault() -> None:
    """Forget that a file could not be applied at an earlier start."""
    if Installation.objects.filter(config_fault__isnull=False).exists():
        with snapshot_store.config_transaction():
            Installation.objects.update(config_fault=None)
