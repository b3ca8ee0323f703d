"""Work out what a session had read before a recorded call, under a configuration that may never have applied."""

import functools
import itertools
import math
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.core.provenance import trust, values
from tooling.core.provenance.values import Kind
from tooling.core.receipt_states import State
from tooling.core.redaction import MASK
from tooling.core.replay_simulation import Recorded
from tooling.core.rule_replay import is_truncated
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Conversation, Event, Receipt, Session, SessionLabel, ValueSource
from tooling.provenance import sources

SESSIONS_CACHED = 512
MOST_UNKNOWN_LABELS = 4  # Up to this many, every combination is tried; past it, none, each alone and all.
_EITHER = [False, True]


class _Sources(NamedTuple):
    """What vouches for values in one session."""

    read: list[tuple[float, str, "array[int]"]]  # when, the receipt or message, and the hashes
    gaps: list[tuple[float, str]]  # the same for what may have vouched for more than the ledger shows


class _Gain(NamedTuple):
    at: float
    receipt_id: str


def _hashes(root_id: str, tokens: Iterable[str]) -> "array[int]":
    return array("Q", b"".join(sources.hashed(root_id, tokens)))


class LedgerHistory:
    """Answers from the ledger. It reads nothing until a rule needs it, and then each session once."""

    def __init__(self) -> None:
        self._sources = functools.lru_cache(SESSIONS_CACHED)(self._read_sources)
        self._gains = functools.lru_cache(SESSIONS_CACHED)(self._read_gains)
        self._trusted = functools.cache(_trusted_tools)
        self._labelled = functools.cache(_labelled_tools)
        self._opened_at = functools.lru_cache(SESSIONS_CACHED)(_opened_at)

    @functools.cached_property
    def _words_kept_since(self) -> float:
        """When this installation began to keep the hashes of users' words."""
        migrations = MigrationRecorder(connection).migration_qs
        found = migrations.filter(app="tooling", name="0012_provenance_and_budgets").values_list("applied", flat=True)
        return max((at.timestamp() for at in found), default=0)

    @functools.cached_property
    def _pruned_before(self) -> float:
        """The time before which receipts may be missing."""
        if not Event.objects.filter(notable=True, kind="ledger.pruned").exists():
            return 0
        oldest = (
            Receipt.objects.filter(state=State.SUCCEEDED).order_by("id").values_list("created_at", flat=True).first()
        )
        return oldest.timestamp() if oldest else math.inf

    def traced(self, snapshot: ConfigSnapshot, call: Recorded, arguments: Json, refused: Collection[str]) -> list[bool]:
        """Return whether the call would have been traced, or both answers if the ledger cannot tell."""
        targets = snapshot.targets_of(call.tool_key)
        if targets is None:
            return [False]
        if is_truncated(arguments):
            return _EITHER
        needed = [value for value in values.find_in_arguments(arguments, targets) if value.kind != Kind.ADDRESS]
        shown = [value.token for value in needed if MASK[:-1] not in value.text]  # A link loses its last bracket.
        root_id = call.sessions[-1].id
        missing = set(_hashes(root_id, shown))
        has_gap = False
        for session in call.sessions if missing else ():
            read, gaps = self._sources(snapshot, session.id, root_id)
            has_gap = has_gap or any(at <= call.at and name not in refused for at, name in gaps)
            for at, name, hashes in read:
                if missing and at <= call.at and name not in refused:
                    missing.difference_update(hashes)
        if missing:
            return _EITHER if has_gap else [False]
        return _EITHER if len(shown) < len(needed) or _may_hide_values(call, arguments, targets) else [True]

    def _read_sources(self, snapshot: ConfigSnapshot, session_id: str, root_id: str) -> _Sources:
        """Use the stored hashes where they were made under the same trust, and else the ledger's results."""
        trusted = self._trusted(snapshot)
        found = _Sources([], [])
        words = 0
        for row in ValueSource.objects.filter(session=session_id):
            if not row.tool_key or (row.tool_key in trusted and trusted[row.tool_key].version == row.trust_version):
                found.read.append((row.at.timestamp(), row.name, array("Q", bytes(row.hashes))))
                words += 0 if row.tool_key else row.size
        opened_at = self._opened_at(session_id)
        may_lack_words = session_id == root_id and (
            opened_at < self._words_kept_since or words > sources.HASHES_PER_SESSION - trust.TOKENS_PER_SOURCE
        )
        if may_lack_words or (trusted and opened_at < self._pruned_before):
            found.gaps.append((0, ""))
        stored = {name for _, name, _ in found.read}
        receipts = Receipt.objects.filter(session=session_id, state=State.SUCCEEDED)
        for receipt in receipts.iterator(50) if trusted else ():
            if receipt.id in stored or receipt.tool_key not in trusted or not receipt.finished_at:
                continue
            at, result = receipt.finished_at.timestamp(), receipt.stored_result
            if receipt.masked and result and "structuredContent" in result:
                result = None  # Its stand-ins cannot be told from real values.
            if result is None or MASK in jsontext.dumps(result):
                found.gaps.append((at, receipt.id))
            tokens = trust.vouched_by_result(result or {}, trusted[receipt.tool_key], receipt.arguments)
            found.read.append((at, receipt.id, _hashes(root_id, tokens)))
        return found

    def labels(self, snapshot: ConfigSnapshot, call: Recorded, refused: Collection[str]) -> list[tuple[str, ...]]:
        """Return the labels that the session would have had, or each possible set if earlier calls were pruned."""
        root_id = call.sessions[-1].id
        had = [
            name
            for name, gains in self._gains(snapshot, root_id).items()
            if any(at < call.at and id != call.id and id not in refused for at, id in gains)
        ]
        unknown = []
        if self._pruned_before and self._opened_at(root_id) < self._pruned_before:
            unknown = sorted({name for names in self._labelled(snapshot).values() for name in names} - set(had))
        sizes = range(len(unknown) + 1) if len(unknown) <= MOST_UNKNOWN_LABELS else (0, 1, len(unknown))
        return [tuple(sorted((*had, *more))) for size in sizes for more in itertools.combinations(unknown, size)]

    def _read_gains(self, snapshot: ConfigSnapshot, root_id: str) -> dict[str, list[_Gain]]:
        """Return when a family of sessions would have gained each label."""
        found: dict[str, list[_Gain]] = {}
        for names, gain in self._labelled_reads(snapshot, root_id):
            for name in names:
                found.setdefault(name, []).append(gain)
        return found

    def _labelled_reads(self, snapshot: ConfigSnapshot, root_id: str) -> Iterator[tuple[Iterable[str], _Gain]]:
        labelled = self._labelled(snapshot)
        roots = [root_id, *_sharing_labels(root_id)]
        family = _with_descendants(roots)
        sent = Receipt.objects.filter(session__in=family, attempt__gt=0)
        seen = set()
        for id, key, created_at, started_at in sent.values_list("id", "tool_key", "created_at", "started_at"):
            seen.add(id)
            yield labelled.get(key, ()), _Gain((started_at or created_at).timestamp(), id)
        reads = Event.objects.filter(session_id__in=family, kind__in=("resource.read", "prompt.read"))
        for at, data in reads.values_list("at", "data"):
            if upstream := snapshot.upstreams.get(data.get("upstream")):
                yield upstream.labels, _Gain(at.timestamp(), "")
        # These also cover a call that was pruned, or that another session made before this one took its work over.
        for label in SessionLabel.objects.filter(root__in=roots):
            if label.receipt_id not in seen:
                yield _labels_of_origin(snapshot, label), _Gain(label.at.timestamp(), label.receipt_id or "")


def _may_hide_values(call: Recorded, arguments: Json, targets: Collection[str]) -> bool:
    """Return whether a redacted argument may have held a link or a target."""
    masked = [leaf.path for leaf in values.leaves(arguments) if MASK in leaf.text] if MASK in call.arguments else []
    if not masked:
        return False
    if call.edit or any("." in target and target.startswith((*masked, "*")) for target in targets):
        return True
    # If it was traced when it arrived, its receipt says whether any of its values was redacted.
    stored = Receipt.objects.filter(id=call.id).values_list("provenance", flat=True).first()
    return not stored or bool(stored["left_out"]) or any(origin["value"] == MASK for origin in stored["values"])


def _trusted_tools(snapshot: ConfigSnapshot) -> dict[str, trust.Trust]:
    return {key: trusted for key in snapshot.tools if (trusted := trust.for_tool(snapshot, key))}


def _labelled_tools(snapshot: ConfigSnapshot) -> dict[str, Collection[str]]:
    return {key: names for key in snapshot.tools if (names := snapshot.labels_of(key))}


def _labels_of_origin(snapshot: ConfigSnapshot, label: SessionLabel) -> Iterable[str]:
    """Return what the tool or upstream that brought a stored label gives under this configuration."""
    if label.receipt_id is None and label.origin in snapshot.upstreams:
        return snapshot.upstreams[label.origin].labels
    key = next((tool.key for tool in snapshot.tools.values() if label.origin in (tool.name, tool.full_name)), None)
    return snapshot.labels_of(key) if key else [label.name]


def _opened_at(session_id: str) -> float:
    at = Session.objects.filter(id=session_id).values_list("created_at", flat=True).first()
    return at.timestamp() if at else 0


def _sharing_labels(root_id: str) -> list[str]:
    """Return the MCP session that lists a conversation's tools, or the conversations of such a session."""
    listing = Conversation.objects.filter(session=root_id).values_list("listing_session_id", flat=True)
    listed = Conversation.objects.filter(listing_session_id=root_id).values_list("session_id", flat=True)
    return [id for id in (*listing, *listed) if id]


def _with_descendants(roots: list[str]) -> list[str]:
    family, level = list(roots), roots
    while level := list(Session.objects.filter(parent__in=level).values_list("id", flat=True)):
        family += level
    return family
