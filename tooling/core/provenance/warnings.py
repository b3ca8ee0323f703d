"""Find the likely mistakes in a configuration's targets, trust and labels."""

import difflib
import re
from collections.abc import Iterator

from tooling.core import globs
from tooling.core.provenance import trust
from tooling.core.redaction import masking
from tooling.core.snapshot import ConfigSnapshot, Tool

_TESTED_LABEL = re.compile(r"""['"]([^'"]*)['"]\s+in\s+session\.labels""")


def find_mistakes(snapshot: ConfigSnapshot) -> Iterator[tuple[str, str]]:
    """Yield each entry that has a likely mistake, with a sentence about it."""
    for tool in snapshot.tools.values():
        if tool.full_name in snapshot.settings:
            yield from ((f"tools.{tool.full_name}", text) for text in _tool_mistakes(snapshot, tool))
    for name, upstream in snapshot.upstreams.items():
        if upstream.hooks and upstream.trusted:
            yield f"upstreams.{name}", "trusted does nothing here, since the agent can write what its own tools return"
    given = {label for spec in snapshot.upstreams.values() for label in spec.labels}
    given |= {label for setting in snapshot.settings.values() for label in setting.labels}
    with_targets = [name for name, setting in snapshot.settings.items() if setting.targets is not None]
    for rule in snapshot.rules:
        when = rule.spec.when or ""
        for label in sorted(set(_TESTED_LABEL.findall(when)) - given):
            yield f"rules.{rule.name}", f"no tool or upstream gives the label {label}"
        if "call.traced" in when and not any(globs.any_match(name, rule.spec.tools) for name in with_targets):
            yield f"rules.{rule.name}", "none of its tools has targets, so call.traced is always false"


def _tool_mistakes(snapshot: ConfigSnapshot, tool: Tool) -> Iterator[str]:
    setting = snapshot.setting(tool)
    if (setting.trusted or setting.trusted_fields) and not trust.can_be_trusted(tool):
        yield "it cannot be trusted, since the agent can write what it returns"
    schema = tool.manifest.served["inputSchema"] if tool.manifest and not tool.manifest.fault else {}
    names = list(schema.get("properties") or ())
    for target in setting.targets or () if names else ():
        paths = masking.normalised_paths((target,))
        if not any(masking.paths_below(paths, name) for name in names):
            close = difflib.get_close_matches(target, names, 1)
            fix = f"did you mean {close[0]}?" if close else "check its spelling"
            yield f"targets names {target}, which is not an argument, so nothing is checked there; {fix}"
