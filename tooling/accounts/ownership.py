"""Give a person access to their own sessions and receipts, and to anyone else's only by their role."""

from tooling.accounts import users
from tooling.core.errors import NotFound
from tooling.core.roles import Right
from tooling.models import Person, Receipt, Session


def require(person: Person, right: Right, owner: str | None, what: str) -> None:
    """Raise unless the person is the owner or has the right. A member gets NotFound for another's record."""
    if owner == person.username and Right.OWN in person.rights:
        return
    if Right.READ not in person.rights:
        raise NotFound(f"There is no such {what}.")
    users.require(person, right)


def require_session(person: Person, right: Right, session: Session) -> None:
    require(person, right, session.person, "session")


def require_receipt(person: Person, right: Right, receipt: Receipt) -> None:
    require(person, right, receipt.person, "receipt")
