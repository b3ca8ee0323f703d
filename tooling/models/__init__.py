"""The tables. Anything may read them; only `tooling` writes them."""

from tooling.models.accounts import Credential, Person
from tooling.models.config import (
    ENTRIES,
    Agent,
    Check,
    ConfigEntry,
    ConfigSource,
    DeclaredEntry,
    Group,
    Notice,
    Rule,
    Secret,
    ToolSetting,
    Upstream,
)
from tooling.models.connections import PersonalConnection
from tooling.models.conversations import AnnouncedCall, Conversation, PrunedConversation
from tooling.models.dynamic import DynamicChange
from tooling.models.feed import LogExport
from tooling.models.installation import Installation, Pause, Process
from tooling.models.ledger import BudgetTotal, BudgetUse, Event, LargeResult, Payload, RateUse, Receipt
from tooling.models.mailbox import Letter
from tooling.models.metrics import Tally
from tooling.models.notifications import Delivery, NoticeCursor
from tooling.models.provenance import SessionLabel, ValueSource
from tooling.models.registry import Flip, Manifest, Tool, Verdict
from tooling.models.rollups import Rollup, RollupMark
from tooling.models.seals import ChainHead, Seal, SpentKey
from tooling.models.search import Embedding, Search
from tooling.models.sessions import Catalog, Connection, Grant, Revision, Session, ToolState
from tooling.models.sign_in import ClientRegistration, SignIn

__all__ = [
    "ENTRIES",
    "Agent",
    "AnnouncedCall",
    "BudgetTotal",
    "BudgetUse",
    "Catalog",
    "ChainHead",
    "Check",
    "ClientRegistration",
    "ConfigEntry",
    "ConfigSource",
    "Connection",
    "Conversation",
    "Credential",
    "DeclaredEntry",
    "Delivery",
    "DynamicChange",
    "Embedding",
    "Event",
    "Flip",
    "Grant",
    "Group",
    "Installation",
    "LargeResult",
    "Letter",
    "LogExport",
    "Manifest",
    "Notice",
    "NoticeCursor",
    "Pause",
    "Payload",
    "Person",
    "PersonalConnection",
    "Process",
    "PrunedConversation",
    "RateUse",
    "Receipt",
    "Revision",
    "Rollup",
    "RollupMark",
    "Rule",
    "Seal",
    "Search",
    "Secret",
    "Session",
    "SessionLabel",
    "SignIn",
    "SpentKey",
    "Tally",
    "Tool",
    "ToolSetting",
    "ToolState",
    "Upstream",
    "ValueSource",
    "Verdict",
]
