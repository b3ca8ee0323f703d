"""Sessions, their catalogs, and what belongs to a session."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from django.db import models
from django.db.models import Q
from django.utils import timezone

from tooling.models.accounts import Credential
from tooling.models.fields import JsonText

GRANT_MINUTES = 15


class Catalog(models.Model):
    """A packed `core.catalog.Catalog`. Equal ones are stored once."""

    id = models.TextField(primary_key=True)
    packed = models.BinaryField()
    listed = models.PositiveIntegerField()
    hidden = models.PositiveIntegerField()


class SessionKind(StrEnum):
    """How a session was opened."""

    API = "api"  # opened through the REST API, with a token of its own
    HANDSHAKE = "handshake"  # opened by MCP's `initialize`
    STANDING = "standing"  # used by a key's MCP requests that made no handshake
    CONVERSATION = "conversation"  # opened by a coding agent's hook


class EndCause(StrEnum):
    """Why a session ended."""

    CLOSED = "closed"  # by its MCP client, which may reconnect and ask for an answer
    IDLE = "idle"
    AGENT = "agent"  # through the REST API
    OPERATOR = "operator"


def is_open() -> Q:
    """Return the condition for the sessions whose `status` is open."""
    has_lapsed = Q(credential__expires_at__lte=timezone.now()) | Q(credential__person__is_active=False)
    return Q(ended_at=None, credential__revoked_at=None) & ~has_lapsed


class Session(models.Model):
    """One conversation of an agent."""

    id = models.TextField(primary_key=True)
    kind = models.TextField()  # a SessionKind
    agent = models.TextField()
    credential = models.ForeignKey(Credential, models.PROTECT, db_index=False)  # the key that opened it
    token_digest = models.TextField(null=True, unique=True)
    label = models.TextField(default="")  # also the name of a named standing session
    user = models.TextField(default="")  # the agent's claim
    person = models.TextField(default="", db_default="")  # whose key opened it; empty for a shared key
    client = JsonText(default=dict)  # what a handshake declared
    parent = models.ForeignKey("self", models.CASCADE, null=True, related_name="children")
    ancestors = JsonText(default=list)
    delegated = JsonText(null=True)
    # By group, oldest first: {code, evidence, listed}. A search over MCP activates a group without listing it.
    activations = JsonText(default=dict)
    catalog = models.ForeignKey(Catalog, models.PROTECT, db_index=False)
    revision = models.PositiveIntegerField(default=1)
    created_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField(null=True)
    end_cause = models.TextField(db_default="", default="")  # an EndCause, once it has ended

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["credential", "label", "user"],
                condition=Q(kind="standing", ended_at=None),
                name="one_standing_session",
            )
        ]
        indexes = [
            models.Index(fields=["agent", "id"], name="session_by_agent"),
            models.Index(fields=["user", "id"], name="session_by_user"),
            models.Index(fields=["person", "id"], condition=~Q(person=""), name="session_by_person"),
            models.Index(fields=["kind", "seen_at"], condition=Q(ended_at=None), name="session_open"),
            models.Index(
                fields=["agent", "person", "seen_at", "credential"], condition=Q(ended_at=None), name="session_open_by"
            ),
        ]

    @property
    def status(self) -> str:
        """open, ended or, if its key no longer works, key_revoked, key_expired or person_deactivated."""
        if self.ended_at:
            return "ended"
        if self.credential.valid:
            return "person_deactivated" if self.credential.state == "suspended" else "open"
        return "key_revoked" if self.credential.revoked_at else "key_expired"

    @property
    def root_id(self) -> str:
        """Its topmost ancestor, or itself."""
        return str(self.ancestors[0]) if self.ancestors else self.id

    @property
    def is_withdrawn(self) -> bool:
        """Whether it was ended in a way that stops its waiting calls too."""
        return self.end_cause in (EndCause.AGENT, EndCause.OPERATOR)

    @property
    def resend_scope(self) -> str:
        """A client that reconnects gets a new handshake session, and may re-send there."""
        return f"{self.credential_id}/{self.user}" if self.kind == SessionKind.HANDSHAKE else self.id


class Revision(models.Model):
    """One numbered version of a session's catalog, with what caused it."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="revisions", db_index=False)
    number = models.PositiveIntegerField()
    catalog = models.ForeignKey(Catalog, models.PROTECT)
    cause = models.TextField()  # opened, keyword, searched, activated, refresh, auto_refresh, dynamic, hook or listed
    author = models.TextField()
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "number"], name="revision_once")]


class GrantQuerySet(models.QuerySet["Grant"]):
    def in_force(self, at: datetime | None = None) -> Self:
        """Keep the grants that are not revoked, and had not lapsed at that time (by default, now)."""
        return self.filter(revoked_at=None, at__gt=(at or timezone.now()) - timedelta(minutes=GRANT_MINUTES))


class Grant(models.Model):
    """A person's "allow for this session": it waives one version of one rule, for one manifest, until it lapses."""

    session = models.ForeignKey(Session, models.CASCADE, related_name="grants")
    tool = models.TextField()
    manifest_id = models.TextField()
    rule = models.TextField()
    rule_version = models.PositiveIntegerField()
    by = models.TextField()
    at = models.DateTimeField(default=timezone.now)
    revoked_at = models.DateTimeField(null=True)

    objects = GrantQuerySet.as_manager()


class ToolState(models.Model):
    """The state that Python tools keep for a session. `holder` is the running receipt that has locked it."""

    session = models.OneToOneField(Session, models.CASCADE, primary_key=True)
    values = models.BinaryField(null=True)  # encrypted
    holder = models.TextField(null=True)


class Connection(models.Model):
    """Which process holds a session's connection to a stateful upstream."""

    session_id = models.TextField()  # empty where sessions share the connection
    upstream = models.TextField()
    process = models.TextField()
    connection = models.TextField(default="")  # changes when the upstream's state was lost

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session_id", "upstream"], name="connection_once")]
