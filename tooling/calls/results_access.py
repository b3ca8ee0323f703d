"""Decide which receipts an agent may read. An agent gets the unredacted result, so this is stricter than for people."""

from tooling import sessions
from tooling.core.errors import NotFound
from tooling.ledger import receipts
from tooling.models import Conversation, Receipt, Session
from tooling.models.sessions import EndCause

WITHDRAWN = "A person ended this call's session, so only people can read its receipts."


def find_for_session(receipt_id: str, session: Session) -> Receipt:
    """Return a receipt of this session, of an earlier connection of its client, or of a conversation that uses it."""
    receipt = receipts.find(receipt_id)
    is_own = receipt.session_id == session.id or receipt.resend_scope == session.resend_scope
    if not (is_own or Conversation.objects.filter(pk=receipt.session_id, listing_session_id=session.id).exists()):
        raise NotFound("There is no such receipt.")
    check_not_withdrawn(receipt)
    return receipt


def check_not_withdrawn(receipt: Receipt) -> None:
    """Raise NotFound if an operator has ended the receipt's session."""
    if Session.objects.filter(id=receipt.session_id, end_cause=EndCause.OPERATOR).exists():
        raise NotFound(WITHDRAWN)


async def is_withdrawn(receipt: Receipt) -> bool:
    """Return whether an operator has ended the receipt's session, as of a second ago at most."""
    return (await sessions.get(receipt.session_id)).end_cause == EndCause.OPERATOR
