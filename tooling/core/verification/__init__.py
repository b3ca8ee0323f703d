"""Check a ledger, given as the records of an export: read from the database, or from a file."""

from tooling.core.verification.files import FORMAT, signed_lines, verify_file
from tooling.core.verification.report import Report
from tooling.core.verification.verifier import verify

__all__ = ["FORMAT", "Report", "signed_lines", "verify", "verify_file"]
