"""`toolcrib connect --undo`: take out what `connect` added, and delete its own files."""

import shutil
from pathlib import Path

from console.laptop import Failure, archive, outages, settings_files, stored
from console.laptop.applications import APPLICATIONS
from console.laptop.entries import JsonHook
from console.laptop.settings_files import SettingsFile
from console.laptop.transport import Address


def run(url: str | None, dry_run: bool) -> bool:
    """Undo the connection, which must be to `url` if that is given. Return False if a file was left alone."""
    paths, saved = settings_files.changed_paths(), stored.read("connection.json")
    if not (paths or saved):
        print("There is nothing to undo.")
        return True
    if url and saved and Address(url).url != saved["url"]:
        raise Failure(f"This machine is connected to {saved['url']}, not {Address(url).url}. Nothing was changed.")
    for application in APPLICATIONS:
        if application.hooks_file not in paths and _runs_our_copy(application.hooks_file):
            raise Failure(
                f"{application.hooks_file} has Toolcrib's hooks, but there is no record of them. Nothing was changed."
                " Run `connect URL` again and then `--undo`, or take them out yourself."
            )
    outcomes = [_undo_file(path, dry_run) for path in paths]
    if all(outcomes) and not dry_run:  # A hook that is left in a file needs the program and the key.
        _forget(saved)
    return all(outcomes)


def _runs_our_copy(path: Path) -> bool:
    try:
        return f"/.config/toolcrib/{archive.NAME}".encode() in path.read_bytes()
    except OSError:
        return False


def _undo_file(path: Path, dry_run: bool) -> bool:
    try:
        file = SettingsFile(path)
        moves_codex_hooks = _moves_codex_hooks(file)
        if dry_run:
            file.without_entries()  # It raises if the file cannot be edited.
        else:
            file.undo()
    except (Failure, OSError) as error:
        settings_files.report_left_alone(path, error)
        return False
    print(f"{'Would remove' if dry_run else 'Removed'} Toolcrib's entries from {path}.")
    if moves_codex_hooks:
        print("  That moves your later hooks up, and Codex trusts a hook by its place. Trust them again under /hooks.")
    return True


def _moves_codex_hooks(file: SettingsFile) -> bool:
    hooks = [entry for entry in file.recorded_entries() if isinstance(entry, JsonHook)]
    # Cursor's file has the same name, but no groups.
    return file.path.name == "hooks.json" and any(hook.is_grouped and hook.has_later_hooks(file.text) for hook in hooks)


def report_unsent() -> int:
    """Say how many hooks from outages are still kept, if any, and return that number."""
    if unsent := outages.count_kept():
        print(f"Hooks from an outage that could not be sent: {unsent}. They stay in {stored.path('outages')},")
        print("and `connect` with their gateway's address sends them.")
    return unsent


def _forget(saved: dict[str, str]) -> None:
    """Delete our own files. Hooks from an outage that still cannot be sent stay."""
    if saved:
        outages.Gateway(Address(saved["url"], saved.get("ca_file", "")), saved["key"]).send_kept()
        print(f"The key works until it is revoked, and an application's backups may have it. See {saved['url']}/me.")
    if not report_unsent():
        shutil.rmtree(stored.path("outages"), ignore_errors=True)
    for name in ("connection.json", settings_files.RECORD, archive.NAME):
        stored.remove(stored.path(name))
    folder = Path(stored.path())
    if all(file.name == ".gitignore" for file in folder.iterdir()):
        stored.remove(stored.path(".gitignore"))
        if not folder.is_symlink():
            folder.rmdir()
