"""The files for an organisation's managed settings. They hold no key, since each person has their own."""

import json
import shlex

from console.laptop import archive, toml_edits
from console.laptop.applications import APPLICATIONS, Application

FOLDER = "/usr/local/lib/toolcrib"
PYTHON = "/usr/bin/python3"  # A bare name would run whatever a project or an agent puts first on PATH.
_PLUGIN = f"{FOLDER}/toolcrib-plugin.js"


def _files(application: Application, url: str) -> dict[str, str]:
    text = ""
    for entry in application.hook_entries([PYTHON, "-I", "-S", f"{FOLDER}/{archive.NAME}"], "--url", url):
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
        f"# The hooks run {PYTHON}. Check that it is Python 3.11 or later on each machine. If it is not, as on\n"
        "# macOS, put the absolute path of one that only an administrator can change in its place.\n"
        f"# Each person then runs {shlex.join([PYTHON, f'{FOLDER}/{archive.NAME}', 'connect', url])}\n"
    ]
    for application in APPLICATIONS:
        parts += [f"# {application.title}: {place}\n{text}" for place, text in _files(application, url).items()]
    return "\n".join(parts)
