"""Identify the holder of a bearer credential, and decide which sessions and receipts they may reach."""

from dataclasses import dataclass

from tooling import sessions
from tooling.accounts import credentials
from tooling.calls.call import CallingKey
from tooling.core.errors import NotFound, Unauthenticated
from tooling.core.roles import Right
from tooling.models import Credential, Person, Receipt, Session
from tooling.models.accounts import CredentialKind
from tooling.runtime import large_values

AGENT_KINDS = (CredentialKind.AGENT, CredentialKind.SESSION)


@dataclass(frozen=True)
class Principal:
    credential: Credential
    session_id: str | None  # set for a session's token, whose credential is the key that opened it

    @property
    def kind(self) -> str:
        """A CredentialKind."""
        return CredentialKind.SESSION if self.session_id else self.credential.kind

    @property
    def person(self) -> Person:
        assert self.credential.person, "only a user's token and a personal key have a person"
        return self.credential.person

    @property
    def actor(self) -> str:
        return self.person.username if self.kind == CredentialKind.USER else ""

    @property
    def caller(self) -> str:
        """The name under which work on its large values is queued."""
        holder = self.credential.person
        return large_values.caller_of(self.credential.agent, holder.username if holder else None)

    @property
    def key(self) -> CallingKey:
        """The key that the receipts of this principal's calls name."""
        return CallingKey(self.credential.id, self.credential.label, self.session_id is not None)

    async def session(self, session_id: str, *, fresh: bool = True) -> Session:
        """Return the session, if this principal may reach it. One that it may not looks like none."""
        session = await sessions.get(session_id, fresh=fresh)
        if not self._reaches(session.id, session.agent, session.person):
            raise NotFound("There is no such session.")
        return session

    def check_receipt(self, receipt: Receipt) -> Receipt:
        """Return the receipt, or raise NotFound if it is another agent's, another person's or another session's."""
        if not self._reaches(receipt.session_id, receipt.agent, receipt.person or ""):
            raise NotFound("There is no such receipt.")
        return receipt

    def _reaches(self, session_id: str, agent: str, person: str) -> bool:
        holder = self.credential.person
        is_own = person == (holder.username if holder else "")
        if self.kind == CredentialKind.USER:
            return is_own or Right.READ in self.person.rights
        return is_own and agent == self.credential.agent and self.session_id in (None, session_id)


def refuse_access_token(authorization: str) -> None:
    """Raise if a request to any route but `/mcp` carries a signed-in client's token, which is made for that alone."""
    if authorization.partition(" ")[2].strip().startswith(credentials.ACCESS_TOKEN_PREFIX):
        raise Unauthenticated("A signed-in client's token works only at /mcp. Use a personal key here.")


async def identify(authorization: str | None) -> Principal:
    """Authenticate the value of an Authorization header."""
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("Send a key or a token in the header Authorization: Bearer.")
    return Principal(*await credentials.authenticate(token.strip()))
