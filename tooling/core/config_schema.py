"""The shape of each kind of configuration entry."""

import difflib
import re
from decimal import Decimal
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tooling.core import event_kinds, limits, roles
from tooling.core.people import SELF

ConfigurableEffect = Literal["read", "idempotent", "write"]
Action = Literal["allow", "ask", "deny"]
Seconds = Annotated[float, Field(gt=0, le=limits.DEADLINE_SECONDS)]

BUILTIN_GROUPS = ("capabilities", "session", "workspace", "dynamic", "code")
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
HOOK_DEADLINE_SECONDS = 900
PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
BUDGET = rf"[0-9]{{1,12}}(\.[0-9]{{1,6}})?/({'|'.join(PERIODS)})"
# ${VAR} and ${VAR:-default} read the host; ${secret:NAME} reads a secret that is stored encrypted.
# ${person:NAME} reads a secret that the session's person gave for this upstream.
REFERENCE = re.compile(
    r"\$\{(?:secret:(?P<secret>[^}]+)|person:(?P<person>[A-Za-z_]\w*)"
    r"|(?P<variable>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?)\}"
)
_PERSON_REFERENCE_START = re.compile(r"\$\{person:(?!-)")
# The escape for `${`. Nobody sets this variable, and what a reference gives is never expanded again.
LITERAL_DOLLAR = "${TOOLCRIB_DOLLAR:-$}"
_HAS_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A path that must not be joined to a base folder: it starts with a reference, or with a Windows drive.
ROOTED = re.compile(r"\$\{|[A-Za-z]:[\\/]")


def escape(text: str) -> str:
    """Return what to write in an entry so that it resolves to exactly this text."""
    return text.replace("${", LITERAL_DOLLAR + "{")


def _web_address(url: str) -> str:
    if not url.startswith("${"):
        parts = urlsplit(REFERENCE.sub("0", url))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("write a whole address that starts with http:// or https://")
    return url


def _address_or_file(place: str) -> str:
    return _web_address(place) if _HAS_SCHEME.match(place) else place


def _label(label: str) -> str:
    if not NAME.fullmatch(label):
        raise ValueError("write a label of up to 64 letters, digits, hyphens and underscores")
    return label


WebAddress = Annotated[str, AfterValidator(_web_address)]
Label = Annotated[str, AfterValidator(_label)]
ValuePath = Annotated[str, Field(pattern=r"\S")]
MaskKind = Literal["secrets", "card", "iban", "us_ssn", "email", "phone"]


class Spec(BaseModel):
    """The base of every configuration entry: strict, immutable, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)

    @property
    def host_only(self) -> bool:
        """Whether it runs code or reads the host, so that only the host's command line may set it."""
        return any(found["variable"] for found in REFERENCE.finditer(self.model_dump_json()))

    def _one_of(self, *keys: str) -> None:
        """Raise unless exactly one of these keys is set."""
        given = [key for key in keys if getattr(self, key)]
        if len(given) != 1:
            found = f"; it has {' and '.join(given)}" if given else ""
            raise ValueError(f"give exactly one of {', '.join(keys)}{found}")


class OAuthSpec(Spec):
    """The `oauth` table of an upstream."""

    grant: Literal["browser", "client_credentials"] = "browser"
    issuer: WebAddress | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scopes: list[str] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.grant == "client_credentials" and not (self.issuer and self.client_id and self.client_secret):
            raise ValueError("client_credentials needs issuer, client_id and client_secret")
        if self.client_id and not self.issuer:
            raise ValueError("a client_id needs the issuer that it is registered with")
        return self


class UpstreamSpec(Spec):
    """`[upstreams.NAME]`: an MCP server, a REST API or a Python module that offers tools, or coding agents' hooks."""

    url: WebAddress | None = None
    openapi: Annotated[str, AfterValidator(_address_or_file)] | None = None
    headers: dict[str, str] = {}
    oauth: OAuthSpec | None = None
    per_person: bool = False
    sync_as: str | None = None
    transport: Literal["auto", "http", "sse"] = "auto"
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    module: str | None = None
    hooks: bool = False
    keep_results: bool = False
    keep_prompts: bool = False
    on_outage: Literal["deny", "allow"] = "deny"
    protocol: Literal["auto", "handshake"] = "auto"
    enabled: bool = True
    trust_annotations: bool = False
    trusted: bool = False
    labels: list[Label] = []
    roots: bool = False  # whether it is told a caller's roots, which some servers take as the folders to allow
    prefix: Annotated[str, Field(pattern=r"^([A-Za-z_][A-Za-z0-9_-]*)?$")] | None = None
    include: list[str] = ["*"]
    exclude: list[str] = []
    deadline: Seconds = 60
    start_timeout: Seconds | None = None  # for it to start and complete the handshake; see `start_seconds`
    on_change: Literal["quarantine", "accept"] = "quarantine"
    isolation: Literal["session", "shared"] = "session"
    idle: Seconds = 600
    max_connections: Annotated[int, Field(ge=1)] = 64
    interval: Seconds = 30
    grace: Annotated[float, Field(ge=0)] = 60

    @model_validator(mode="after")
    def _one_route(self) -> Self:
        self._one_of("openapi" if self.openapi else "url", "command", "module", "hooks")
        for key in ("keep_results", "keep_prompts", "on_outage"):
            if getattr(self, key) not in (False, "deny") and not self.hooks:
                raise ValueError(f"{key} goes with hooks = true; remove it")
        for route, keys in (("url", ("headers", "oauth")), ("command", ("args", "env", "cwd"))):
            for key in keys:
                if getattr(self, key) and not (getattr(self, route) or (route == "url" and self.openapi)):
                    raise ValueError(f"{key} goes with {route}; remove it")
        if self.openapi and (self.oauth or self.per_person) and not (self.address or self.openapi.startswith("${")):
            raise ValueError("with a description in a file, oauth and per_person need the API's url")
        return self

    @model_validator(mode="after")
    def _personal_credentials(self) -> Self:
        if _PERSON_REFERENCE_START.search(self.model_dump_json(exclude={"headers", "env"})):
            raise ValueError("${person:NAME} goes only in headers or env")
        for value in (*self.headers.values(), *self.env.values()):
            if _PERSON_REFERENCE_START.search(REFERENCE.sub("", value)):
                raise ValueError("write ${person:NAME} with a name of letters, digits and underscores")
        if not self.per_person:
            if self.person_names or self.sync_as:
                raise ValueError(f"{'sync_as' if self.sync_as else '${person:NAME}'} needs per_person = true")
        elif self.oauth and self.oauth.grant != "browser":
            raise ValueError('per_person goes with grant = "browser", since client credentials belong to no person')
        elif not (self.oauth or self.person_names):
            raise ValueError('per_person needs oauth = { grant = "browser" }, or ${person:NAME} in headers or env')
        if self.sync_as is not None and not roles.NAME.fullmatch(self.sync_as):
            raise ValueError("sync_as takes the name of a user")
        return self

    @property
    def description_url(self) -> str | None:
        """The web address of its OpenAPI description, unless that is a file."""
        return self.openapi if self.openapi and _HAS_SCHEME.match(self.openapi) else None

    @property
    def address(self) -> str | None:
        """The web address that an admin gave, to whose origin alone its credentials are sent."""
        return self.url or self.description_url

    @property
    def person_names(self) -> list[str]:
        """The names of the secrets that each person gives."""
        values = (*self.headers.values(), *self.env.values())
        return sorted({found["person"] for value in values for found in REFERENCE.finditer(value) if found["person"]})

    @property
    def start_seconds(self) -> float:
        """The time that starting gets beyond a request's own. A command may first have to download its package."""
        return self.start_timeout or (60 if self.command else 0)

    @property
    def deadline_seconds(self) -> float:
        """The deadline of its calls. An application's report comes only after its own prompt and its tool."""
        return HOOK_DEADLINE_SECONDS if self.hooks and "deadline" not in self.model_fields_set else self.deadline

    @property
    def host_only(self) -> bool:
        reads_a_file = bool(self.openapi) and not self.description_url
        return reads_a_file or not (self.address or self.hooks) or super().host_only


class ToolSpec(Spec):
    """`[tools.NAME]`: an admin's settings for one tool."""

    effect: ConfigurableEffect | None = None
    deadline: Seconds | None = None
    enabled: bool = True
    redact: list[str] = []
    targets: list[ValuePath] | None = None  # With None, no call of the tool is traced.
    trusted: bool | None = None  # None leaves it to the upstream
    trusted_fields: list[ValuePath] = []
    labels: list[Label] = []
    keywords: list[Annotated[str, Field(pattern=r"\S")]] = []


class CheckSpec(Spec):
    """`[checks.NAME]`: a health check that guards groups."""

    env: str | list[str] | None = None
    file: str | None = None
    http: WebAddress | None = None
    tcp: Annotated[str, Field(pattern=r"^.+:\d{1,5}$")] | None = None
    command: str | list[str] | None = None
    python: Annotated[str, Field(pattern=r"^.+:\w+$")] | None = None
    cwd: str | None = None
    interval: Seconds = 30
    grace: Annotated[float, Field(ge=0)] = 60
    timeout: Seconds = 5

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        self._one_of("env", "file", "http", "tcp", "command", "python")
        return self

    @property
    def host_only(self) -> bool:
        return not (self.http or self.tcp) or super().host_only


def _person_or_group(name: str) -> str:
    if not roles.NAME.fullmatch(name):
        raise ValueError("write the name of a user or of a group of people; patterns are not taken")
    return name


PersonOrGroup = Annotated[str, AfterValidator(_person_or_group)]
Approver = Annotated[str, AfterValidator(lambda name: name if name == SELF else _person_or_group(name))]


class GroupSpec(Spec):
    """`[groups.NAME]`: a set of tools that can be granted to agents."""

    description: str = ""
    tools: list[str] = []
    exclude: list[str] = []
    keywords: list[Annotated[str, Field(pattern=r"\S")]] = []
    checks: list[str] = []
    people: list[PersonOrGroup] = []
    always: bool = False


class AgentSpec(Spec):
    """`[agents.NAME]`: what an agent is granted, and how its sessions behave."""

    description: str = ""
    groups: list[str] = []
    people: list[PersonOrGroup] = []
    approvers: list[Approver] = []
    disclosure: Literal["full", "progressive"] = "full"
    project: str = "default"
    refresh: Literal["manual", "auto"] = "manual"
    attended: bool = True
    on_unknown: Literal["block", "continue"] = "block"
    hold: Annotated[float, Field(ge=0, le=3600)] = 45


def _rate(rate: str) -> str:
    if not re.fullmatch(rf"[1-9]\d{{0,8}}/({'|'.join(PERIODS)})", rate):
        raise ValueError(f'write a count and one of {", ".join(PERIODS)}, such as "10/minute"')
    return rate


def _budget(budget: str) -> str:
    if not re.fullmatch(BUDGET, budget, re.ASCII) or not float(budget.partition("/")[0]):
        raise ValueError(f'write an amount above 0 and one of {", ".join(PERIODS)}, such as "1000/day" or "12.50/hour"')
    return budget


class RuleSpec(Spec):
    """`[rules.NAME]`: allows, asks about, denies, limits or masks the calls that it matches."""

    description: str = ""
    tools: Annotated[list[str], Field(min_length=1)] = ["*"]
    agents: Annotated[list[str], Field(min_length=1)] = ["*"]
    when: str | None = None
    action: Action | None = None
    quorum: Annotated[int, Field(ge=1)] = 1
    approvers: list[str] = []
    expires: Annotated[float, Field(gt=0, le=30 * 86400)] = 900
    rate: Annotated[str, AfterValidator(_rate)] | None = None
    budget: Annotated[str, AfterValidator(_budget)] | None = None
    amount: str | None = None
    per: Literal["agent", "person", "session"] = "agent"
    over: Literal["deny", "ask"] = "deny"
    mask: list[MaskKind] = []

    @property
    def budget_in_words(self) -> str:
        """The budget with its thousands separated, as amounts are shown."""
        amount, _, period = str(self.budget).partition("/")
        return f"{Decimal(amount):,f}/{period}"

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.action or self.rate or self.budget or self.mask):
            raise ValueError('give an action ("allow", "ask" or "deny"), a rate, a budget or a mask')
        if "ask" not in (self.action, self.over) and (self.quorum > 1 or self.approvers):
            raise ValueError('quorum and approvers go with action = "ask" or over = "ask"')
        if not self.budget and (self.amount is not None or self.over != "deny"):
            raise ValueError("amount and over go with a budget")
        if self.per != "agent" and not (self.rate or self.budget):
            raise ValueError("per goes with a rate or a budget")
        return self


NOTIFICATION_TYPES = ("held", "unknown", "quarantine", "flip")
_NOTIFICATION_EVENTS = (*NOTIFICATION_TYPES, *event_kinds.PATTERNS)


def _notification_event(name: str) -> str:
    if name in _NOTIFICATION_EVENTS:
        return name
    close = difflib.get_close_matches(name.lower(), _NOTIFICATION_EVENTS, 1)
    choices = f"use {', '.join(NOTIFICATION_TYPES)}, a kind such as config.changed, or a pattern such as call.*"
    raise ValueError(f"there is no event {name[:80]!r}; " + (f"did you mean {close[0]}?" if close else choices))


NotificationEvent = Annotated[
    str, AfterValidator(_notification_event), Field(json_schema_extra={"enum": list(_NOTIFICATION_EVENTS)})
]


class NotificationSpec(Spec):
    """`[notices.NAME]`: where notifications are sent, and for which events."""

    webhook: WebAddress | None = None
    secret: str | None = None
    url: str | None = None
    events: list[NotificationEvent] = list(NOTIFICATION_TYPES)
    approvers: list[str] = []

    @model_validator(mode="after")
    def _one_channel(self) -> Self:
        self._one_of("webhook", "url")
        if bool(self.webhook) != bool(self.secret):
            raise ValueError("a webhook needs a secret to sign with, and only a webhook takes one")
        if self.kinds and not self.webhook:
            raise ValueError(f"only a webhook takes {self.kinds[0]}; a url takes {', '.join(NOTIFICATION_TYPES)}")
        return self

    @property
    def kinds(self) -> list[str]:
        """Those of its `events` that are kinds of the ledger's events, or patterns of them."""
        return [name for name in self.events if name not in NOTIFICATION_TYPES]


KINDS: dict[str, type[Spec]] = {
    "upstreams": UpstreamSpec,
    "tools": ToolSpec,
    "checks": CheckSpec,
    "groups": GroupSpec,
    "agents": AgentSpec,
    "rules": RuleSpec,
    "notices": NotificationSpec,
}
