"""Decides and records. These names are what a module of Python tools imports; none of them needs Django."""

from tooling.core.python_tools import Pending, ToolContext, ToolError, tool

__all__ = ["Pending", "ToolContext", "ToolError", "tool"]
