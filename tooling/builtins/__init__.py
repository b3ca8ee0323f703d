"""Built-in tools, a module for each group, written as any Python tools are.

A module's `TRAITS` gives by name what only a built-in tool may have: the effect "none", and `always_ask`.
"""
