import json
import re
import textwrap
import tomllib

import jsonschema_rs
import pytest

from tests.support.server import ROOT
from tooling.core import config_file, config_json_schema, offline_config, policy_test_schema
from tooling.core.config_descriptions import DESCRIPTIONS
from tooling.core.config_validation import BadConfiguration

SCHEMA = config_json_schema.build()
VALIDATOR = jsonschema_rs.validator_for(SCHEMA)


def examples():
    yield "demo", (ROOT / "console/demo/toolcrib.toml").read_text()
    yield "coding agent", (ROOT / "docs/examples/coding-agent.toml").read_text()
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for found in re.finditer(r"```toml\n(.*?)```|<<'?EOF'?\n((?:source|\[).*?)EOF", page.read_text(), re.DOTALL):
            yield page.name, textwrap.dedent(found[1] or found[2])


def keys(schema, path=""):
    """Yield the path and the schema of each key."""
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from keys(inner, path)
    for key, inner in schema.get("properties", {}).items():
        yield path + key, inner
        yield from keys(inner, f"{path}{key}.")


def test_the_checked_in_copy_is_current():
    copy = json.loads((ROOT / "docs/toolcrib.schema.json").read_text())
    assert copy == SCHEMA, "run: uv run toolcrib schema > docs/toolcrib.schema.json"


def test_it_is_a_schema_that_describes_every_key():
    jsonschema_rs.meta.validate(SCHEMA)
    assert {path: schema.get("description") for path, schema in keys(SCHEMA)} == DESCRIPTIONS


def test_every_example_is_valid():
    found = list(examples())
    assert {"demo", "README.md", "configuration.md", "policy-tests.md"} <= {page for page, _ in found}
    errors = [(page, e.message) for page, text in found for e in VALIDATOR.iter_errors(tomllib.loads(text))]
    assert not errors


@pytest.mark.parametrize(
    "text",
    [
        "sorce = 'a'",
        "source = 'a b'",
        "locked = 'yes'",
        "agents.a.group = []",
        "agents.'a b' = {}",
        "agents.a.hold = -1",
        "groups.code.tools = ['*']",
        "upstreams.a = {}",
        "upstreams.a = { url = 'http://a', command = 'b' }",
        "upstreams.a = { url = 'http://a', oauth = { scope = [] } }",
        "tools.a.effect = 'none'",
        "checks.a.tcp = 'host'",
        "rules.a.tools = ['*']",
        "rules.a.action = 'hold'",
        "rules.a.rate = '1/week'",
        "notices.a.webhook = 'http://a'",
        "[tests]",
        "tests = [{ agent = 'a', tool = 'b' }]",
        "tests = [{ agent = 'a', tool = 'b', expect = 'ask', session = { person = 'c' } }]",
    ],
)
def test_it_refuses_what_the_models_refuse(text):
    assert not VALIDATOR.is_valid(tomllib.loads(text))
    with pytest.raises(BadConfiguration):
        file = config_file.parse(text)
        offline_config.require_shapes(file.entries)
        for table in file.tests:
            policy_test_schema.parse(table)
