"""The files for an organisation's managed settings. They hold no key, since each person has their own."""

import json

from console.laptop import archive, toml_edits
from console.laptop.applications import APPLICATIONS, Application

FOLDER = "/usr/local/lib/toolcrib"
_PLUGIN = f"{FOLDER}/toolcrib-plugin.js"


def _files(application: Application, url: str) -> dict[str, str]:
    text = ""
    for entry in application.hook_entries(["python3", "-I", "-S", f"{FOLDER}/{archive.NAME}"], "--url", url):
        text = entry.add(text)
    linux, mac = application.managed
    place = linux if linux == mac else f"{linux} (on macOS, {mac})"
    if application.client == "opencode":
        return {place: json.dumps({"plugin": [f"file://{_PLUGIN}"]}, indent=2) + "\n", _PLUGIN: text}
    if application.client == "codex":
        hooks = {"managed_dir": FOLDER} | json.loads(text)["hooks"]
        text = toml_edits.table(("features",), {"hooks": True}) + "\n" + toml_edits.table(("hooks",), hooks)
    return {place: text}


def describe(url: str) -> str:
    """Return each file under a line that says where it goes."""
    parts = [
        f"# Install {url}/{archive.NAME} as {FOLDER}/{archive.NAME}, and merge these into each machine's files.\n"
        f"# Each person then runs: python3 {FOLDER}/{archive.NAME} connect {url}\n"
    ]
    for application in APPLICATIONS:
        parts += [f"# {application.title}: {place}\n{text}" for place, text in _files(application, url).items()]
    return "\n".join(parts)
