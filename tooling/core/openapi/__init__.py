"""OpenAPI descriptions as tools: `document` reads one, `operations` lists its tools, and `requests` builds a call."""
