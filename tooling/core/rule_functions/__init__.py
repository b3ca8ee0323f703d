"""The functions with which a condition reads a command, a path, a query or a URL. Each raises where it is unsure."""
