"""Judge and record a coding agent's own tools, which its application reports through hooks."""
