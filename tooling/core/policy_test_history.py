"""Work out a policy test's `call.traced` and `session.labels` from what it says that the session had read."""

from collections.abc import Sequence
from typing import NamedTuple

from tooling.core import jsontext
from tooling.core.policy_test_schema import PolicyTestSpec
from tooling.core.provenance import trust, values
from tooling.core.python_tools import text_result
from tooling.core.snapshot import ConfigSnapshot, Tool


class SessionHistory(NamedTuple):
    labels: list[str]
    traced: bool
    why_untraced: str  # empty if it is traced, or the test says that it is not


def of(policy: ConfigSnapshot, test: PolicyTestSpec, tool: Tool, earlier: Sequence[Tool]) -> SessionHistory:
    """Trace the test's call. `earlier` has the tool of each of the test's earlier calls."""
    labels = sorted({*test.session.labels, *(name for one in earlier for name in policy.labels_of(one.key))})
    if test.traced is not None:
        return SessionHistory(labels, test.traced, "")
    targets = policy.targets_of(tool.key)
    if targets is None:
        return SessionHistory(labels, False, f"[tools.{tool.full_name}] has no targets")
    vouched = {token for text in test.user_said for token in trust.vouched_by_text(text)}
    for call, its_tool in zip(test.earlier, earlier, strict=True):
        if trusted := trust.for_tool(policy, its_tool.key):
            text = call.result if isinstance(call.result, str) else jsontext.dumps(call.result)
            vouched |= trust.vouched_by_result(text_result(text), trusted, call.arguments)
    needed = (value for value in values.find_in_arguments(test.arguments, targets) if value.kind != values.Kind.ADDRESS)
    unsourced = [jsontext.dumps(value.text[:80]) for value in needed if value.token not in vouched]
    return SessionHistory(labels, not unsourced, unsourced[0] + " has no trusted source" if unsourced else "")
