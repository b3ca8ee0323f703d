"""Stop calls: pause an agent, a person, a tool, an upstream or all writes, or end a session."""

from django.utils import timezone

from tooling import approvals, models, sessions
from tooling.accounts import users
from tooling.config import snapshot_store
from tooling.core import jsontext, receipt_states, visibility
from tooling.core.errors import Conflict, NotFound, RequestError
from tooling.core.snapshot import ConfigSnapshot, PauseKind
from tooling.ledger import events
from tooling.models import Receipt, Session
from tooling.models.sessions import EndCause
from tooling.runtime import secret_values

KINDS = tuple(kind.value for kind in PauseKind)
LISTED_SESSIONS = 500  # the most ids to put in one query
NOTE_CHARACTERS = 500


def _target(snapshot: ConfigSnapshot, kind: str, name: str) -> str:
    """Return the name under which a pause is stored, or raise if there is nothing of that name to pause."""
    if kind not in KINDS:
        raise RequestError(f"Pause one of: {', '.join(KINDS)}.")
    if kind == PauseKind.WRITES:
        return ""
    if kind == PauseKind.PERSON:
        return users.named(jsontext.storable(name)).username
    if kind == PauseKind.TOOL:
        if f"capabilities/{name}" in snapshot.tools:
            raise RequestError(
                f"{name} only leads to other tools and calls, so it cannot be paused. Pause those, or the agent."
            )
        targets = {known: tool.full_name for tool in snapshot.tools.values() for known in (tool.name, tool.full_name)}
    else:
        targets = {known: known for known in (snapshot.agents if kind == PauseKind.AGENT else snapshot.upstreams)}
    if name not in targets:
        raise NotFound(f"There is no {kind} {jsontext.dumps(name)}.")
    return targets[name]


def preview(kind: str, name: str) -> int:
    """Return the number of held and queued calls that a pause would cancel, or raise if it names the wrong thing.

    A name with all writes is refused here, and not in `pause`: a script that sends one must still stop the writes.
    """
    if kind == PauseKind.WRITES and name:
        raise RequestError(
            f"All writes covers every agent and tool, so it takes no name. To pause only {jsontext.dumps(name)},"
            " choose an agent, a person, a tool or an upstream. Nothing was paused."
        )
    snapshot = snapshot_store.get_fresh()
    return len(_waiting_calls(snapshot, kind, _target(snapshot, kind, name)))


def pause(kind: str, name: str, actor: str, note: str = "") -> int:
    """Set a pause, or give one that is in force a new note. Return the number of waiting calls that it cancelled."""
    snapshot = snapshot_store.get_fresh()
    target = _target(snapshot, kind, name)
    note = jsontext.storable(secret_values.redactor(snapshot).text(note.strip()), NOTE_CHARACTERS)
    with snapshot_store.config_transaction(tools=False):
        in_force = models.Pause.objects.filter(kind=kind, target=target).first()
        if in_force is None or note not in ("", in_force.note):
            values = {"by": actor, "note": note, "at": timezone.now()}
            models.Pause.objects.update_or_create(kind=kind, target=target, defaults=values)
            data = {"kind": kind, "target": target, "note": note}
            events.record("pause.set", data, actor=actor, subject=_subject(kind, target))
    # The pause is already in force, so a call that a crash leaves waiting is refused if anyone approves it.
    waiting = _waiting_calls(snapshot, kind, target)
    return approvals.cancel_waiting(waiting, actor, f"A pause cancelled this call. {note}")


def _waiting_calls(snapshot: ConfigSnapshot, kind: str, target: str) -> list[str]:
    """Return the ids of the held and queued calls that a pause covers."""
    calls = Receipt.objects.filter(state__in=receipt_states.WAITING)
    if kind == PauseKind.PERSON:
        return list(calls.filter(person=target).values_list("id", flat=True))
    waiting = calls.values_list("id", "agent", "tool_key", "effect")
    return [
        receipt_id
        for receipt_id, agent, key, effect in waiting
        if key in snapshot.tools and visibility.paused(kind, target, agent, snapshot.tools[key], effect)
    ]


def resume(kind: str, name: str, actor: str, shown: str | None = None) -> None:
    """Lift a pause, also one whose agent, tool or upstream has since been removed.

    `shown` is the version of the pause that a form showed. If it has another by now, this raises Conflict.
    """
    target = "" if kind == PauseKind.WRITES else jsontext.storable(name)
    if not models.Pause.objects.filter(kind=kind, target=target).exists():
        target = _target(snapshot_store.get_fresh(), kind, name)
    with snapshot_store.config_transaction(tools=False):
        in_force = models.Pause.objects.filter(kind=kind, target=target).first()
        if in_force is None:
            raise Conflict("That is not paused.")
        if shown not in (None, in_force.version):
            raise Conflict(
                f"{in_force.by} paused it again after this page was opened, so it was not resumed. Reload the page to"
                " see why."
            )
        in_force.delete()
        events.record("pause.lifted", {"kind": kind, "target": target}, actor=actor, subject=_subject(kind, target))


def _subject(kind: str, target: str) -> str:
    if kind == PauseKind.PERSON:
        return f"users.{target}"
    return f"{kind}s.{target}" if target else kind


def end_session(session: Session, actor: str) -> None:
    """End a session and its children, and cancel their waiting calls. With no `actor`, its own agent ends it."""
    ended = set(sessions.end(session, actor, EndCause.OPERATOR if actor else EndCause.AGENT))
    calls = Receipt.objects.filter(state__in=receipt_states.WAITING)
    if len(ended) <= LISTED_SESSIONS:
        calls = calls.filter(session__in=ended)
    waiting = [receipt_id for receipt_id, session_id in calls.values_list("id", "session") if session_id in ended]
    approvals.cancel_waiting(waiting, actor, "This call's session was ended.")
