"""Where an upstream is, and what it offers."""

from dataclasses import dataclass, field
from typing import Any

from tooling.core import secret_detection
from tooling.core.config_schema import UpstreamSpec
from tooling.core.jsontext import Json


@dataclass(frozen=True, repr=False)
class Route:
    """An upstream's settings with each `${...}` resolved to its current value. It holds secrets, so it has no repr."""

    name: str
    spec: UpstreamSpec
    # Whose credentials these are. Empty means the upstream's own. A newer route replaces an older one, as after a
    # rotation, only if both have the same principal.
    principal: str = ""
    # The person whose requests it carries, if the upstream is `per_person`. They share no connection with anyone.
    person: str = ""
    secrets: set[str] = field(default_factory=set, compare=False)  # further ones to mask, such as its access tokens

    @property
    def server(self) -> tuple[object, ...]:
        """Return the settings that cannot change without a new connection."""
        spec = self.spec
        owner = self.principal if spec.per_person else ""
        return spec.url, spec.transport, spec.command, spec.args, spec.env, spec.cwd, spec.protocol, spec.roots, owner

    def mask(self, text: str) -> str:
        """Redact this route's URL and secrets from text that the upstream wrote."""
        headers = [value for name, value in self.spec.headers.items() if secret_detection.is_secret_header(name, value)]
        variables = [
            value for name, value in self.spec.env.items() if secret_detection.must_redact_variable(name, value)
        ]
        words = [word for value in headers for word in value.split()]
        for value in sorted(
            [self.spec.url or "", self.spec.description_url or "", *words, *variables, *self.secrets],
            key=len,
            reverse=True,
        ):
            if len(value) >= 8:
                text = text.replace(value, "[redacted]")
        return text


class LatestRoutes:
    """The newest route of each principal that has used a connection, for traffic that outlives a request.

    The connection's own traffic (the handshake, the GET stream, the closing DELETE) belongs to the principal that
    opened it. So it follows that principal's rotated credentials, and never uses anybody else's.
    """

    def __init__(self, opener: Route) -> None:
        self._opener = opener.principal
        self._by_principal = {opener.principal: opener}

    def record(self, route: Route) -> None:
        self._by_principal[route.principal] = route

    def own(self) -> Route:
        """Return the route for the connection's own traffic."""
        return self._by_principal[self._opener]

    def latest(self, route: Route) -> Route:
        """Return the newest route that has the same principal as this one."""
        return self._by_principal[route.principal]


@dataclass(frozen=True)
class Listing:
    """An upstream's tools, and what it said about itself in the handshake."""

    tools: list[Any]
    instructions: str
    capabilities: Json
    protocol: str
    stateful: bool
