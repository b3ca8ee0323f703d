"""Mask configured secrets, and the kinds of value that rules name, in what an agent receives."""

from tooling.core.masks.masker import MARKER, Masker, SecretForms, secret_forms

__all__ = ["MARKER", "Masker", "SecretForms", "secret_forms"]
