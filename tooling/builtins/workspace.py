"""The `workspace` group."""
