"""A tool's targets, trust and labels as they hold now, for its page, its form and the API."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tooling.core.provenance import trust, values
from tooling.core.snapshot import ConfigSnapshot, Tool


@dataclass
class ToolProvenance:
    """A tool's targets, trust and labels, with what its upstream sets."""

    targets: Annotated[list[str] | None, Field(description="Null if none are set. No call is then traced.")]
    suggested_targets: Annotated[list[str], Field(description="From the names and formats in its schema.")]
    trusted: Annotated[bool, Field(description="Whether its results vouch for values.")]
    trusted_fields: Annotated[list[str], Field(description="If there are any, only these vouch.")]
    can_be_trusted: Annotated[bool, Field(description="False if an agent can write its results.")]
    labels: list[str]


def of(snapshot: ConfigSnapshot, tool: Tool) -> ToolProvenance:
    trusted = trust.for_tool(snapshot, tool.key)
    return ToolProvenance(
        targets=snapshot.setting(tool).targets,
        suggested_targets=values.suggested_targets(tool.manifest and tool.manifest.definition.get("inputSchema")),
        trusted=trusted is not None,
        trusted_fields=list(trusted.fields) if trusted else [],
        can_be_trusted=tool.upstream in snapshot.upstreams and trust.can_be_trusted(tool),
        labels=sorted(set(snapshot.labels_of(tool.key))),
    )
