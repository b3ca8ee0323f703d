"""On a process's PYTHONPATH, this adds to its wall clock the seconds in the file that STEPPED_CLOCK_FILE names."""

import os
import time
from datetime import datetime
from pathlib import Path

from django.utils import timezone

_real_time_ns = time.time_ns


def _time_ns():
    return _real_time_ns() + int(Path(os.environ["STEPPED_CLOCK_FILE"]).read_text()) * 10**9


class _SteppedDatetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.fromtimestamp(time.time(), tz)


time.time_ns = _time_ns
time.time = lambda: _time_ns() / 1e9
timezone.datetime = _SteppedDatetime
