"""Time masking, and count its false alarms: python -m tests.benchmarks.masking [FOLDER ...] [--show]

Every value that is masked in a folder's text, and in this repository's, is counted. `--show` prints each one's line
as it is masked, so that false alarms can be told from true values.
"""

import argparse
import json
import secrets
import subprocess
import time
import timeit
from collections import Counter
from pathlib import Path
from typing import get_args

from tooling.core.config_schema import MaskKind
from tooling.core.masks import Masker, secret_forms
from tooling.core.python_tools import text_result

ROOT = Path(__file__).parents[2]
KINDS = frozenset(get_args(MaskKind))
SIZE = 100_000


def samples():
    """Results of 100 kB, by title."""
    prose = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))[:SIZE]

    def rows(every):
        note = 'Asked about order 58213.\nSaid "thanks" on 2024-05-01.'
        made = [{"id": 100_000 + n, "name": f"Customer {n}", "total": n * 1.25, "note": note} for n in range(780)]
        for n in range(0, len(made), every) if every else ():
            made[n]["note"] = f"Paid with {'4' + '1' * 15} for c{n}@example.com today."
        return made

    return {
        "prose": text_result(prose),
        "JSON text, nothing to mask": text_result(json.dumps(rows(0))),
        "JSON text, 40 values": text_result(json.dumps(rows(39))),
        "structured content, 40 values": {"content": [], "structuredContent": {"rows": rows(39)}},
        "JSON text, 1,560 values": text_result(json.dumps(rows(1))),
    }


def milliseconds(work, *arguments):
    return min(timeit.repeat(lambda: work(*arguments), timer=time.process_time, number=10, repeat=9)) * 100


def report_times():
    forms = secret_forms(secrets.token_hex(20) for _ in range(10))
    maskers = {"nothing": ({}, frozenset()), "10 secrets": (forms, frozenset()), "and all kinds": (forms, KINDS)}
    for title, result in samples().items():
        size = len(result["content"][0]["text"] if result["content"] else json.dumps(result["structuredContent"]))
        times = {name: milliseconds(Masker(*given).message, result) * SIZE / size for name, given in maskers.items()}
        print(f"{title}, ms for 100 kB: " + ", ".join(f"{name} {ms:.2f}" for name, ms in times.items()))


def report_alarms(title, paths, show):
    counts, size = Counter(), 0
    for path in paths:
        try:
            text = path.read_text()
        except (UnicodeDecodeError, OSError):
            continue
        size += len(text.encode())
        masker = Masker({}, KINDS)
        masked = masker.text(text)
        counts.update(masker.counts)
        for line in masked.splitlines() if show and masker.counts else ():
            if (place := line.find("[masked:")) >= 0:
                print(f"  {path.name}: {line[max(place - 60, 0) : place + 50].strip()}")
    found = ", ".join(f"{kind} {counts[kind]}" for kind in get_args(MaskKind))
    print(f"{title}, {size / 1000:,.0f} kB, different values in each file: {found}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--show", action="store_true")
    options = parser.parse_args()
    if missing := [str(folder) for folder in options.folders if not folder.is_dir()]:
        parser.error(f"not a folder: {', '.join(missing)}")
    report_times()
    for folder in options.folders:
        report_alarms(folder, sorted(folder.rglob("*")), options.show)
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    own = [ROOT / name for name in tracked.splitlines() if "mask" not in Path(name).name]  # Those hold true examples.
    report_alarms("this repository", own, options.show)


if __name__ == "__main__":
    main()
