"""The `dynamic` group."""
