"""`toolcrib connect`: add the gateway's MCP entry and its hooks to the coding agents on this machine."""

import argparse
import json
import os
import shlex
import sys
import textwrap
from pathlib import Path

from console.laptop import Failure, applications, archive, managed, outages, settings_files, sign_in, stored, undo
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
        is_complete = (undo.run if options.undo else _connect)(options.url, options.dry_run)
    except (Failure, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if is_complete else 1


def _connect(url: str, dry_run: bool) -> bool:
    ca_file = os.environ.get("SSL_CERT_FILE", "")
    address, saved = Address(url, ca_file and str(Path(ca_file).absolute())), stored.read("connection.json")
    replaced = saved.get("url") if saved.get("url") != address.url else None
    saved = {} if replaced else saved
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
        _store(address, key)
    outcomes = [_set_up(application, address.url, key, dry_run) for application in found]
    if replaced:
        print(f"This {'would replace' if dry_run else 'replaced'} the connection to {replaced}.")
        print(f"The key for that gateway still works until it is revoked. See {replaced}/me.")
    _warn_of_other_address(address)
    if not dry_run:
        _send_kept(outages.Gateway(address, key))
        command = shlex.join(["python3", stored.path(archive.NAME), "connect", "--undo"])
        print(f"Restart the applications that are open. To undo: {command}")
    return all(outcomes)


def _store(address: Address, key: str) -> None:
    stored.make_folder()
    connection = {"url": address.url, "key": key, "ca_file": address.ca_file}
    stored.write(stored.path("connection.json"), json.dumps(connection).encode())
    stored.write(stored.path(archive.NAME), archive.build(), 0o700)


def _warn_of_other_address(address: Address) -> None:
    if not (given := os.environ.get("TOOLCRIB_URL")):
        return
    try:
        other = Address(given).url
    except Failure:
        other = "no valid address"  # Its text may hold a password.
    if other != address.url:
        print(f"Warning: TOOLCRIB_URL names {other}, and the hooks use it in place of {address.url}. Unset it.")


def _send_kept(gateway: outages.Gateway) -> None:
    """Send the hooks from outages, those of earlier keys too, and say how many are left."""
    if moved := gateway.take_over_kept():
        print(f"Hooks from an outage that were kept under another key, and now go under this one: {moved}.")
    gateway.send_kept()
    undo.report_unsent()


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
        raise Failure(outages.explain(answer, address) + (" The key is the one in TOOLCRIB_KEY." if given else ""))
    if answer.body.strip() != b"{}":
        raise Failure(f"The answer from {address.url} is not Toolcrib's.")
    if answer.headers.get("toolcrib-hooks") == "not-granted":
        raise Failure(
            "Nothing was changed, because this key's agent is granted no upstream with hooks = true, and the hooks"
            " would deny every command and edit. Ask an admin to grant it one."
        )
    return key


def _program() -> list[str]:
    """Return the words that start our copy of `toolcrib.pyz`, whatever the project's Python or its variables are."""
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
    elif setting := application.setting_against_hooks():
        print(f"  Warning: hooks are turned off by {setting}. Until you remove that, its own tools are not checked.")
    trust: list[Entry] = []
    are_hooks_done = True
    if hooks_file == mcp_file:
        server += hooks
    elif hooks or hooks_file in settings_files.changed_paths():
        text = _change(hooks_file, hooks, key, dry_run)
        are_hooks_done = text is not None
        if text and application.client == "codex":
            trust = applications.codex_trust(hooks_file, text, hooks)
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
        command = shlex.join(["chmod", "600", str(mcp_file)])
        print(f"  Other users of this machine can read the key in that file. To stop that: {command}")
    return are_hooks_done


def _change(path: Path, entries: list[Entry], key: str, dry_run: bool) -> str | None:
    """Add entries to a file, and say so. Return its new text, or None if it was left alone."""
    try:
        file = SettingsFile(path)
        text = file.with_entries(entries)
        if not dry_run:
            file.add(entries)
        if text == file.text:
            print(f"  {path} is up to date.")
        elif dry_run:
            # A diff could show other servers' secrets, which may be on the same lines.
            added = ""
            for entry in entries:
                added = entry.add(added)
            print(f"  Would add to {path}:\n{textwrap.indent(added.replace(key, HIDDEN_KEY).rstrip(), '    ')}")
        else:
            print(f"  Changed {path}.")
    except (Failure, OSError) as error:
        settings_files.report_left_alone(path, error)
        return None
    return text
