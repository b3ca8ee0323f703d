"""Translates HTTP and the command line into calls on `tooling`, and decides nothing."""
