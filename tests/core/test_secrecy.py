import json

import pytest

from tooling.core import secrecy

SECRET = "dummy0123456789abcdefghijk"


@pytest.mark.parametrize(
    "entry",
    [
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": {"X-Anything": SECRET}},
        {"env": {"WHATEVER": SECRET}},
        {"url": f"https://user:{SECRET}@example.com/mcp"},
        {"url": f"https://example.com/mcp?api_key={SECRET}&page=1"},
        {"url": f"https://example.com/s/{SECRET}/mcp"},
        {"args": ["--api-key", SECRET]},
        {"args": [f"--token={SECRET}"]},
        {"args": ["--header", f"Authorization: Bearer {SECRET}"]},
        {"args": [f"postgresql://user:{SECRET}@db/name"]},
        {"oauth": {"client_secret": SECRET}},
    ],
)
def test_a_typed_secret_is_taken_out_once(entry):
    cleaned, found = secrecy.extract("upstreams", "x", entry)
    [(name, value)] = found.items()
    assert SECRET not in json.dumps(cleaned)
    assert json.loads(json.dumps(cleaned).replace(f"${{secret:{name}}}", value)) == entry
    assert secrecy.extract("upstreams", "x", cleaned) == (cleaned, {})


def test_what_is_plainly_no_secret_stays_readable():
    entry = {
        "url": "https://example.com/mcp?page=1",
        "headers": {"Accept": "application/json", "Authorization": "Bearer ${TOKEN}"},
        "env": {"NODE_ENV": "production", "ROOT": "/srv/files", "PORT": "8080"},
        "args": ["-y", "@modelcontextprotocol/server-filesystem", "--port", "80"],
    }
    assert secrecy.extract("upstreams", "x", entry) == (entry, {})
