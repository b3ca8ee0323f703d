"""Decide which upstreams' resources, prompts and instructions a session gets.

They are granted with an upstream's own group, never with a tool.
"""

from collections.abc import Sequence

from tooling.core import visibility
from tooling.core.catalog import Catalog
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.reasons import Reason, because
from tooling.core.snapshot import ConfigSnapshot, PauseKind, upstream_check


def granted(snapshot: ConfigSnapshot, agent: str, catalog: Catalog, person: PersonFacts = NOBODY) -> list[str]:
    """Return the synced upstreams whose group is in the session's catalog and is still granted to it."""
    of_agent = snapshot.agents[agent].groups if agent in snapshot.agents else ()
    groups = [name for name in of_agent if not snapshot.is_withheld(name, person)]
    return [
        name for name in catalog.groups if name in groups and name in snapshot.upstreams and name in snapshot.offers
    ]


def unavailable_reason(
    snapshot: ConfigSnapshot, agent: str, upstream: str, person: PersonFacts = NOBODY
) -> Reason | None:
    """Return why a granted upstream cannot be read from at this moment, if it cannot."""
    if not snapshot.upstreams[upstream].enabled:
        return because("disabled", entry=f"upstreams.{upstream}")
    if reason := visibility.person_reason(snapshot, agent, person):
        return reason
    for pause in snapshot.pauses:
        if (pause.kind, pause.target) in ((PauseKind.AGENT, agent), (PauseKind.UPSTREAM, upstream)):
            return pause.reason
    verdict = snapshot.verdicts.get(upstream_check(upstream))
    if not (verdict and verdict.ok):
        trouble = "needs a sign-in" if verdict and verdict.needs_sign_in else "is not answering"
        return because("upstream_down", upstream=upstream, trouble=trouble)
    for check in snapshot.group(upstream).checks:
        verdict = snapshot.verdicts.get(check)
        if not (verdict and verdict.ok):
            return because("check_failed", check=check)
    return None


def prefix(snapshot: ConfigSnapshot, upstream: str) -> str:
    """Return the prefix of the listed names of an upstream's tools and prompts."""
    chosen = snapshot.upstreams[upstream].prefix
    start = upstream if chosen is None else chosen
    return start if not start or start.endswith(("_", "-")) else f"{start}_"


def instructions(snapshot: ConfigSnapshot, agent: str, catalog: Catalog, person: PersonFacts = NOBODY) -> str:
    """Join the granted upstreams' instructions, each under a heading that gives its tools' prefix."""
    sections = []
    for name in granted(snapshot, agent, catalog, person):
        text = snapshot.offers[name].instructions.strip()
        if snapshot.upstreams[name].enabled and text:
            start = prefix(snapshot, name)
            named = f" (its tools' names start with {start})" if start else ""
            sections.append(f"# {name}{named}\n\n{text}")
    return "\n\n".join(sections)


def upstream_of(uri: str, resources: Sequence[tuple[str, str]], templates: Sequence[tuple[str, str]]) -> str | None:
    """Return the upstream that lists the URI, or else the one with the most specific template that fits it.

    `resources` and `templates` are pairs of an upstream and a URI or a template.
    """
    closest = sorted(templates, key=lambda offered: -len(offered[1].partition("{")[0]))
    listing = (upstream for upstream, listed in resources if listed == uri)
    return next(listing, None) or next((upstream for upstream, template in closest if _fits(uri, template)), None)


def _fits(uri: str, template: str) -> bool:
    """Return whether the fixed parts of an RFC 6570 template occur in the URI, in order."""
    first, *others = template.split("{")
    if not uri.startswith(first):
        return False
    at = len(first)
    for part in others:
        fixed = part.partition("}")[2]
        if (at := uri.find(fixed, at)) < 0:
            return False
        at += len(fixed)
    return True
