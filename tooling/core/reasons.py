"""Why a tool is shown or hidden: a code, its evidence, a sentence and a remedy."""

from collections import defaultdict
from typing import NamedTuple

from tooling.core.jsontext import Json

# Sentences reach agents, so they quote names and never a probe's own output.
VISIBLE = {
    "granted": "Granted through the group {group}.",
    "always_on": "The group {group} is always on.",
    "keyword": "The keyword “{keyword}” activated the group {group}.",
    "searched": "A search activated the group {group}.",
    "activated": "{by} activated the group {group}.",
    "dynamic": "A dynamic tool, approved for {scope}.",
}
_REFRESH = "Refresh the session with the tool refresh_tool_list, or by reconnecting. Then call it again."
HIDDEN = {
    "not_granted": (
        "None of its groups is granted to the agent {agent}.",
        "An admin can grant the agent a group that holds it.",
    ),
    "withheld": (
        "The group {group} is only for {people}, and {whose}.",
        "An admin can add the person to one of those. A shared key must be replaced by a personal one.",
    ),
    "not_disclosed": (
        "Granted, but not listed until the group {group} is activated. A call by name is judged like any other.",
        "A keyword, a search or a person activates the group.",
    ),
    "hook": (
        "It stands for a coding agent's own tool, so it is judged through hooks and is never listed.",
        "Nothing needs doing.",
    ),
    "not_delegated": (
        "The parent session did not pass it on.",
        "Open a child with its group, from a parent that has it.",
    ),
    "check_failed": (
        "The check {check} is not passing.",
        "Fix what it tests. A list without the tool then needs a refresh.",
    ),
    "upstream_down": ("The upstream {upstream} {trouble}.", "Its page in the console shows the last error."),
    "quarantined": (
        "Its definition is new or has changed, and no admin has accepted it.",
        "An admin can review the difference on the tool's page.",
    ),
    "rejected": (
        "Its definition is new or has changed, and {by} rejected it.",
        "The upstream can change it again, or an admin can still accept it on the tool's page.",
    ),
    "disabled": ("It is disabled in {entry}.", "An admin can enable it there."),
    "paused": ("{by} paused {what}.", "An operator can resume it."),
    "denied_by_rule": ("The rule {rule} denies it.", "An admin can change the rule."),
    "approval_unreachable": (
        "It needs an approval that nobody can give: {why}.",
        "An admin can add approvers, mark the agent as attended, or allow the tool by a rule.",
    ),
    "unsupported_operation": (
        "Its OpenAPI operation cannot be sent: {fault}",
        "Correct the description, or leave the operation out with `exclude`.",
    ),
    "invalid_schema": ("Its input schema cannot be enforced: {fault}", "The upstream's maker must fix the schema."),
    "shadowed": ("A tool of the same name from {scope} takes its place.", "Rename one, or let the narrower expire."),
    "expired": ("This dynamic tool has expired.", "Define it again, and promote it if it should last."),
}
# These apply to a group or a call, never to a catalog's entry.
OTHER = {
    "empty": ("The group {group} holds no tools.", "Check the group's patterns and what its upstream offers."),
    "person_not_allowed": (
        "{person} may not act as the agent {agent}.",
        "An admin can add them, or a group of theirs, to the agent's people.",
    ),
    "withdrawn": ("An admin withdrew this version of the dynamic tool.", _REFRESH),
    "binding_changed": ("The route to this tool has changed.", _REFRESH),
    "manifest_changed": (
        "The tool's definition has changed, or it is no longer offered.",
        _REFRESH,
    ),
}
_UNLISTED = (
    "A dynamic tool, approved for {scope}. An MCP tool list may not grow by itself, so it runs through call_tool.",
    "A refresh lists it.",
)
_WORDING = {code: (sentence, "") for code, sentence in VISIBLE.items()} | HIDDEN | OTHER


class Reason(NamedTuple):
    """A reason's code, and the evidence that fills in its sentence."""

    code: str
    evidence: Json

    @property
    def _wording(self) -> tuple[str, str]:
        """The template of the sentence, and the remedy."""
        if self.evidence.get("cleared"):
            was = f"It was hidden when the session's list was made: {_WORDING[self.code][0]}"
            return was, f"That has since cleared. {_REFRESH}"
        return _UNLISTED if self.code == "not_disclosed" and "scope" in self.evidence else _WORDING[self.code]

    @property
    def text(self) -> str:
        return self._wording[0].format_map(defaultdict(str, self.evidence))

    @property
    def remedy(self) -> str:
        return self._wording[1]

    def as_json(self) -> Json:
        return {"code": self.code, "text": self.text, "evidence": self.evidence, "remedy": self.remedy}


def because(code: str, **evidence: object) -> Reason:
    """Return a reason with this code and evidence."""
    return Reason(code, evidence)
