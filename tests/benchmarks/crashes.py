"""Kill the server many times under load, and check its writes, budgets, labels and approvals afterwards."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack

from tests.support import crash_loop, databases, services


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="use a throw-away PostgreSQL in place of SQLite")
    options = parser.parse_args()
    started = time.monotonic()
    with ExitStack() as stack:
        if options.postgres:
            databases.POSTGRES = stack.enter_context(services.Postgres()).url
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        faults, counts = crash_loop.run(folder, options.kills, options.seed)
    totals = {"kills": options.kills, "seconds": round(time.monotonic() - started)}
    for name, count in {**totals, **counts, "violated guarantees": len(faults)}.items():
        print(f"{name:40}{count:>8,}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
