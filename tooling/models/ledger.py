"""Receipts and events. Only `tooling.ledger` writes them."""

from enum import StrEnum

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from tooling.core import approval_record, receipt_states
from tooling.core.jsontext import Json
from tooling.models.fields import JsonText
from tooling.models.sessions import Session

UNDELIVERED = "lost"  # see `ledger/answer_tracking.py`


class Via(StrEnum):
    """How a call reached the gateway."""

    MCP = "mcp"
    API = "api"
    HOOK = "hook"  # The application runs the tool itself, so the outcome is its report.


class Receipt(models.Model):
    """The one record of a call, from its acceptance to its outcome."""

    # The contract, fixed when the call is accepted.
    id = models.TextField(primary_key=True)
    session = models.ForeignKey(Session, models.PROTECT, related_name="receipts", db_index=False)
    revision = models.PositiveIntegerField()
    parent = models.TextField(null=True)  # the script that made this call
    agent = models.TextField()
    user = models.TextField(null=True)  # the agent's claim
    person = models.TextField(null=True)  # whom Toolcrib verified; null on a shared key
    via = models.TextField()  # a Via
    tool = models.TextField()
    tool_key = models.TextField(default="")  # empty if the session has no such tool
    manifest_id = models.TextField(default="")
    effect = models.TextField(default="")  # an Effect
    idempotency_key = models.TextField(null=True)
    call_id = models.TextField(default="")  # a provider's own
    fingerprint = models.TextField()  # of the tool and the arguments as asked
    traceparent = models.TextField(default="")
    created_at = models.DateTimeField(default=timezone.now)
    # The key that made the call or, with `by_session_token`, that opened its session. Null on older receipts.
    key_id = models.TextField(null=True)
    key_label = models.TextField(null=True)
    by_session_token = models.BooleanField(null=True)

    # What transitions change. Each is conditional on `step`, and increments it.
    state = models.TextField()  # a State
    step = models.PositiveIntegerField(default=0)
    arguments = JsonText()  # redacted
    version = models.PositiveIntegerField(default=1)  # of the arguments
    edited_fingerprint = models.TextField(default="")
    rule = models.TextField(default="")  # empty if no rule matched and the default decided
    rule_version = models.PositiveIntegerField(default=0)
    # See `core/approval_record.py`.
    approval = JsonText(null=True)
    provenance = JsonText(null=True)  # of a call to a tool with `targets`; see `provenance/origins.py`
    masked = JsonText(null=True)  # how many values were masked in what the agent received, by kind
    approver = models.TextField(null=True)  # the last person to approve or deny it; see `last_approver`
    result = JsonText(null=True)  # redacted; a large one is a LargeResult
    result_digest = models.TextField(default="")
    error_code = models.TextField(default="")
    error_message = models.TextField(default="")
    attempt = models.PositiveIntegerField(default=0)
    in_doubt = models.BooleanField(default=False)  # an earlier attempt may have run
    parked = models.BooleanField(default=False)  # it was sent, and is polled until it ends
    started_at = models.DateTimeField(null=True)
    deadline_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    upstream_ms = models.FloatField(null=True)

    # Bookkeeping, which says nothing about the call.
    owner = models.TextField(null=True)  # the process that runs it, or that must
    due_at = models.DateTimeField(null=True)  # a held call's expiry, or the next attempt or poll
    # Whether its answer was delivered. Only `ledger/answer_tracking.py` sets it.
    caller = models.TextField(null=True)
    resend_scope = models.TextField()
    client_call_id = models.TextField(null=True)  # the client application's own id for the call, which a re-send keeps

    # The unredacted result, on the copy that was settled in this process.
    answer: Json | None = None
    # Large arguments and their JSON, on the copy that was admitted here, so that the writer need not encode them.
    encoded_arguments: tuple[Json, bytes] | None = None

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["session", "idempotency_key"], condition=Q(idempotency_key__isnull=False), name="key_once"
            ),
            models.CheckConstraint(condition=Q(state__in=receipt_states.STATES), name="known_state"),
        ]
        indexes = [
            *(
                models.Index(fields=[name, "id"], name=f"receipt_by_{name}")
                for name in ("session", "state", "agent", "tool")
            ),
            *(
                models.Index(fields=[name, "id"], condition=Q(**{f"{name}__isnull": False}), name=f"receipt_by_{name}")
                for name in ("user", "person", "parent")
            ),
            models.Index(
                fields=["fingerprint", "caller"], condition=Q(caller__isnull=False), name="receipt_resendable"
            ),
            models.Index(
                fields=["client_call_id"], condition=Q(client_call_id__isnull=False), name="receipt_by_client_call"
            ),
            models.Index(fields=["error_code", "id"], condition=Q(error_code__gt=""), name="receipt_by_error"),
            # For admission. With `state` among its columns, SQLite prefers such an index to `receipt_by_state`.
            *(
                models.Index(fields=["state", "agent", column], condition=Q(state=state), name=f"receipt_{name}")
                for state, column, name in (
                    ("unknown", "fingerprint", "unknown_call"),
                    ("unknown", "edited_fingerprint", "unknown_edit"),
                    ("unknown", "session", "unknown_session"),
                    ("held", "person", "held"),
                )
            ),
            models.Index(
                fields=["state", "fingerprint", "finished_at"], condition=Q(state="denied"), name="receipt_denied"
            ),
        ]

    @property
    def is_open(self) -> bool:
        return self.state in receipt_states.OPEN

    @property
    def can_be_cancelled(self) -> bool:
        """Whether the gateway can still stop it."""
        if self.via == Via.HOOK and self.state == receipt_states.State.RUNNING:
            return False
        return receipt_states.may_transition(self.state, receipt_states.State.CANCELLED, self.effect)

    @property
    def upstream(self) -> str:
        """The tool's upstream or built-in group. Empty if the session has no such tool."""
        return self.tool_key.partition("/")[0]

    @property
    def reconciler(self) -> str | None:
        """The person who settled its unknown outcome."""
        return self.approval["verdict"]["by"] if self.approval and "verdict" in self.approval else None

    @property
    def last_approver(self) -> str | None:
        """The last person to approve or deny it. The first release also stored a reconciler in `approver`."""
        if self.reconciler:
            return next(reversed(approval_record.voters(self.approval)), None)
        return self.approver

    @property
    def waiting_process(self) -> str | None:
        """The process in which its caller is waiting for the answer."""
        return None if self.caller == UNDELIVERED else self.caller

    @property
    def is_undelivered(self) -> bool:
        return self.caller == UNDELIVERED

    @property
    def link(self) -> str:
        return f"{settings.PUBLIC_URL}/receipts/{self.id}"

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    @property
    def stored_result(self) -> Json | None:
        """The redacted result, wherever it is kept."""
        if self.result is None and self.result_digest:
            return LargeResult.objects.filter(receipt=self).values_list("result", flat=True).first()
        return self.result  # type: ignore[no-any-return]


class LargeResult(models.Model):
    """A redacted result that is too large to keep in its receipt's row."""

    receipt = models.OneToOneField(Receipt, models.CASCADE, primary_key=True)
    result = JsonText()


class Payload(models.Model):
    """A call's encrypted, unredacted data: its arguments while it may yet be sent, then its result for a day."""

    receipt = models.OneToOneField(Receipt, models.CASCADE, primary_key=True)
    arguments = models.BinaryField(null=True)
    handle = models.BinaryField(null=True)  # what a parked call is polled with
    result = models.BinaryField(null=True)
    expires_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["expires_at"], condition=Q(expires_at__isnull=False), name="payload_expiry")]


class Event(models.Model):
    """A fact in the ledger. It is appended once and never changed."""

    at = models.DateTimeField(default=timezone.now)
    kind = models.TextField()
    actor = models.TextField(default="")  # a person, or empty for the gateway
    receipt_id = models.TextField(null=True)
    session_id = models.TextField(null=True)
    subject = models.TextField(default="")  # such as rules.big-refunds
    data = JsonText(default=dict)
    # A person did it, or it can cause a notification. These are few, and indexed for the audit log and notifications.
    notable = models.BooleanField(default=False)
    # A MAC, so that the event cannot be edited or forged while it waits for its seal.
    stamp = models.TextField(db_default="")

    class Meta:
        indexes = [
            models.Index(fields=["receipt_id"], condition=Q(receipt_id__isnull=False), name="event_by_receipt"),
            # A call's events are found through its receipt, which spares the call path an index.
            models.Index(fields=["session_id"], condition=Q(session_id__isnull=False), name="event_by_session"),
            models.Index(fields=["id"], condition=Q(notable=True), name="event_notable"),
            models.Index(fields=["subject", "id"], condition=Q(notable=True), name="event_by_subject"),
            models.Index(fields=["at", "id"], condition=Q(notable=True), name="event_by_time"),
            models.Index(fields=["actor", "at", "id"], condition=Q(notable=True), name="event_by_actor"),
            models.Index(fields=["actor", "receipt_id", "kind"], condition=Q(notable=True), name="event_by_decider"),
        ]


class RateUse(models.Model):
    """The last calls that a rule's rate let through for one counter, numbered in order."""

    key = models.TextField()
    number = models.BigIntegerField()
    at = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "number"], name="rate_use_once")]


class BudgetUse(models.Model):
    """What one call has taken from one counter of a budget, in millionths."""

    key = models.TextField()
    receipt_id = models.TextField()
    amount = models.BigIntegerField()
    at = models.FloatField()

    class Meta:
        indexes = [
            models.Index(fields=["key", "at"], name="budget_use_by_time"),
            models.Index(fields=["receipt_id"], name="budget_use_by_receipt"),
        ]


class BudgetTotal(models.Model):
    """The sum of a counter's stored uses, so that a call need not add them up."""

    key = models.TextField(primary_key=True)
    spent = models.TextField()  # an integer, which may pass 64 bits
    at = models.FloatField()  # when it last changed
