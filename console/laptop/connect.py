"""`toolcrib connect`: add the gateway's MCP entry and its hooks to the coding agents on this machine."""

import argparse
import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

from console.laptop import Failure, applications, archive, managed, outages, settings_files, sign_in, stored
from console.laptop.applications import APPLICATIONS, Application
from console.laptop.entries import Entry
from console.laptop.settings_files import SettingsFile
from console.laptop.transport import Address, Answer

HIDDEN_KEY = "YOUR_KEY"


def _options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "toolcrib connect",
        description="Sign in, and add the gateway's MCP entry and hooks to the coding agents on this machine. "
        "If TOOLCRIB_KEY is set, use that key and do not sign in.",
    )
    parser.add_argument("url", metavar="URL", nargs="?", help="the gateway's address")
    parser.add_argument("--dry-run", action="store_true", help="show the change, and make none")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--undo", action="store_true", help="remove what was added")
    choice.add_argument("--managed", action="store_true", help="print the files for an organisation's managed settings")
    options = parser.parse_args(words)
    if not (options.url or options.undo):
        parser.error("give the gateway's address, such as https://toolcrib.example.com")
    return options


def main(words: list[str]) -> int:
    """Run the command, and return its exit status. That is 1 if a file had to be left alone."""
    options = _options(words)
    try:
        if options.managed:
            print(managed.describe(Address(options.url).url), end="")
            return 0
        if os.name != "posix":
            raise Failure("`connect` works on Linux and macOS. On Windows, run it in WSL.")
        is_whole = _undo(options.dry_run) if options.undo else _connect(options.url, options.dry_run)
    except (Failure, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if is_whole else 1


def _connect(url: str, dry_run: bool) -> bool:
    ca_file = os.environ.get("SSL_CERT_FILE", "")
    address, saved = Address(url, ca_file and str(Path(ca_file).absolute())), stored.read("connection.json")
    saved = saved if saved.get("url") == address.url else {}
    address.ca_file = address.ca_file or saved.get("ca_file", "")
    found = [application for application in APPLICATIONS if application.is_installed]
    if not found:
        raise Failure(f"None of these was found: {', '.join(application.title for application in APPLICATIONS)}.")
    if not address.is_secure and address.host not in ("127.0.0.1", "localhost", "::1"):
        print("Warning: this address is not https, so the key and every call will travel unencrypted.")
    if dry_run:
        key = stored.key_from_environment() or saved.get("key") or HIDDEN_KEY
        print(f"Nothing is changed. A real run also stores the key and the hook command in {stored.path()}.")
    else:
        key = _working_key(address, saved.get("key", ""))
        connection = {"url": address.url, "key": key, "ca_file": address.ca_file}
        stored.write(stored.path("connection.json"), json.dumps(connection).encode())
        stored.write(stored.path(archive.NAME), archive.build(), 0o700)
    outcomes = [_set_up(application, address.url, key, dry_run) for application in found]
    if not dry_run:
        print(f"Restart the applications that are open. To undo: python3 {stored.path(archive.NAME)} connect --undo")
    return all(outcomes)


def _try_key(address: Address, key: str) -> Answer:
    """Send an event that the gateway does not record, to learn whether it takes the key."""
    payload = {"hook_event_name": "Connect", "session_id": "connect", "toolcrib": {}}
    return outages.Gateway(address, key).post("claude-code", json.dumps(payload).encode(), 15)


def _working_key(address: Address, saved_key: str) -> str:
    """Return the key in the environment, or the stored one if it still works, or else one from a sign-in."""
    given = stored.key_from_environment()
    answer = _try_key(address, key := given or saved_key)
    if not given and answer.real_status in (401, 403):
        answer = _try_key(address, key := sign_in.get_key(address))
    if answer.real_status != 200:
        raise Failure(outages.explain(answer) + (" The key is the one in TOOLCRIB_KEY." if given else ""))
    if answer.body.strip() != b"{}":
        raise Failure(f"The answer from {address.url} is not Toolcrib's.")
    if answer.headers.get("toolcrib-hooks") == "not-granted":
        raise Failure(
            "Nothing was changed, because this key's agent is granted no upstream with hooks = true, and the hooks"
            " would deny every command and edit. Ask an admin to grant it one."
        )
    return key


def _program() -> list[str]:
    """Return the words that start our copy of the one file, whatever the project's Python or its variables are."""
    python = getattr(sys, "_base_executable", sys.executable)  # A virtual environment may not last.
    return [python, "-I", "-S", stored.path(archive.NAME)]


def _set_up(application: Application, url: str, key: str, dry_run: bool) -> bool:
    """Add the hooks and the MCP entry to one application. Return whether it has both."""
    print(application.title)
    hooks_file, mcp_file = application.hooks_file, application.mcp_file
    by_reference = applications.may_be_committed(mcp_file)
    server = [application.mcp_entry(url, None if by_reference else key)]
    hooks = [] if application.has_managed_hooks else application.hook_entries(_program())
    if not hooks:
        print("  Your organisation's managed settings have the hooks.")
    hooks_text: str | None = ""
    if hooks_file == mcp_file:
        server += hooks
    elif hooks or hooks_file in settings_files.changed_paths():
        hooks_text = _change(hooks_file, hooks, key, dry_run)
    trust = applications.codex_trust(hooks_file, hooks_text or "", hooks) if application.client == "codex" else []
    if _change(mcp_file, server + trust, key, dry_run) is None:
        if trust:
            print("  Codex skips these hooks until you trust them under /hooks.")
        return False
    if trust:
        print("  That marks these hooks, and no others, as trusted. If Codex asks about them, trust them under /hooks.")
    if by_reference:
        print(f"  That file is in a git repository, so it gets no key. Where {application.title} starts,")
        print(f"  set TOOLCRIB_KEY to the key in {stored.path('connection.json')}.")
    elif mcp_file.exists() and all(path.stat().st_mode & 0o005 for path in (mcp_file, *mcp_file.resolve().parents)):
        print(f"  Other users of this machine can read the key in that file. To stop that: chmod 600 {mcp_file}")
    return hooks_text is not None


def _change(path: Path, entries: list[Entry], key: str, dry_run: bool) -> str | None:
    """Add entries to a file, and say so. Return its new text, or None if it was left alone."""
    try:
        file = SettingsFile(path)
        text = file.with_entries(entries)
        if text == file.text:
            print(f"  {path} is up to date.")
        elif dry_run:
            # A diff could show other servers' secrets, which may be on the same lines.
            added = ""
            for entry in entries:
                added = entry.add(added)
            print(f"  Would add to {path}:\n{textwrap.indent(added.replace(key, HIDDEN_KEY).rstrip(), '    ')}")
        else:
            file.add(entries)
            print(f"  Changed {path}.")
    except (Failure, OSError) as error:
        _left_alone(path, error)
        return None
    return text


def _left_alone(path: Path, error: Exception) -> None:
    sys.stdout.flush()
    cause = error.strerror if isinstance(error, OSError) else error
    print(f"  Left {path} alone: {cause}. Mend that, and run this again.", file=sys.stderr)


def _undo(dry_run: bool) -> bool:
    paths, saved, is_whole = settings_files.changed_paths(), stored.read("connection.json"), True
    if not (paths or saved):
        print("There is nothing to undo.")
        return True
    for path in paths:
        try:
            file = SettingsFile(path)
            file.without_entries() if dry_run else file.undo()
            print(f"{'Would remove' if dry_run else 'Removed'} Toolcrib's entries from {path}.")
        except (Failure, OSError) as error:
            _left_alone(path, error)
            is_whole = False
    if is_whole and not dry_run:  # A hook that is left in a file needs the program and the key.
        _forget(saved)
    return is_whole


def _forget(saved: dict[str, str]) -> None:
    """Delete our own files. Hooks from an outage that still cannot be sent stay."""
    unsent = 0
    if saved:
        gateway = outages.Gateway(Address(saved["url"], saved.get("ca_file", "")), saved["key"])
        gateway.send_kept()
        unsent = len(gateway.kept())
        print(f"The key works until it is revoked, and an application's backups may have it. See {saved['url']}/me.")
    if unsent:
        print(f"{unsent} hooks from an outage could not be sent. They are in {stored.path('outages')}.")
    else:
        shutil.rmtree(stored.path("outages"), ignore_errors=True)
    for name in ("connection.json", settings_files.RECORD, archive.NAME):
        stored.remove(stored.path(name))
    if not any((folder := Path(stored.path())).iterdir()):
        folder.rmdir()
