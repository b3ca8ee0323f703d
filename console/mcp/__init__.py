"""`/mcp`: MCP 2026-07-28 ("modern") and the handshake revisions before it, on one route."""
