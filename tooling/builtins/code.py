"""The `code` group."""
