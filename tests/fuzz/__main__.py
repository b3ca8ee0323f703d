"""Fuzz one of our parsers: uv run --with atheris python -m tests.fuzz TARGET [libFuzzer's options]"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tooling"]):
    from tests.fuzz.targets import TARGETS


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}")
    check, seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="toolcrib-fuzz-"))  # It is left behind, with any input that fails.
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    defaults = "-max_total_time=60", "-timeout=10", f"-artifact_prefix={corpus}/"
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *sys.argv[2:]], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
