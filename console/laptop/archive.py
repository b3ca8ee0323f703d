"""Build `toolcrib.pyz`, a zip archive of this package that Python runs."""

import importlib.resources
import importlib.util
import io
import marshal
import zipfile

NAME = "toolcrib.pyz"
# An older Python must be able to parse this. Status 2 denies a call.
_MAIN = b"""\
import sys

if sys.version_info < (3, 11):
    sys.stderr.write("Toolcrib needs Python 3.11 or later.\\n")
    sys.exit(2)

from console.laptop.program import main

main(sys.argv[1:])
"""


def build() -> bytes:
    """Return the archive. It has bytecode, since Python caches none for an archive. Other versions use the source."""
    files = {"__main__.py": _MAIN, "console/__init__.py": b""}
    for file in importlib.resources.files("console.laptop").iterdir():
        if file.name.endswith((".py", ".js")):
            files[f"console/laptop/{file.name}"] = file.read_bytes()
    output = io.BytesIO()
    output.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(output, "w") as archive:
        for name, source in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), source)
            if name.endswith(".py"):
                archive.writestr(zipfile.ZipInfo(name + "c"), _bytecode(name, source))
    return output.getvalue()


def _bytecode(name: str, source: bytes) -> bytes:
    """Return a `.pyc` file of the kind that is not checked against its source (PEP 552)."""
    header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
    return header + marshal.dumps(compile(source, name, "exec", dont_inherit=True))
