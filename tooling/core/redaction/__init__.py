"""Keep secrets out of the copies that are stored and shown."""

from tooling.core.redaction.masking import MASK, Redactor, masked_in, secret_name, written_forms
from tooling.core.redaction.unmasking import masked_paths, masked_values, restore

__all__ = ["MASK", "Redactor", "masked_in", "masked_paths", "masked_values", "restore", "secret_name", "written_forms"]
