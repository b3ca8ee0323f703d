"""Tell people elsewhere of a held call, an unknown outcome, a quarantine or a flip. A notice decides nothing."""

from tooling.notices.deliveries import deliver, hint_due, send_test
from tooling.notices.entries import host_only, remove, save

__all__ = ["deliver", "hint_due", "host_only", "remove", "save", "send_test"]
