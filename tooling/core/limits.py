"""The documented limits. A refusal names the one that was passed."""

MIB = 1024 * 1024

REQUEST_BYTES = 4 * MIB
HEADER_BYTES = 256 * 1024  # of a request's line and headers
READ_SECONDS = 20  # for a request's headers to arrive, and the longest silence within its body
READ_BYTES_A_SECOND = 500  # the slowest that a body may arrive
RESULT_BYTES = 16 * MIB
DESCRIPTION_BYTES = 32 * MIB  # of an OpenAPI description, and of the tools that are made from it
OPERATION_BYTES = 512 * 1024  # of one such tool's input schema
ARGUMENT_DEPTH = 64
TURN_CALLS = 64
TOOLS = 10_000
# For an agent's shared keys together, and for each person who uses the agent.
HELD_CALLS = 5_000
OPEN_SESSIONS = 50_000
SOURCE_CHARACTERS = 100_000
DEADLINE_SECONDS = 24 * 3600
RESEND_SECONDS = 600  # for how long a call with no idempotency key can be recognised as a re-send
LABEL_CHARACTERS = 200
SHORTEST_CALL_ID = 12  # Shorter ids are counters, as some local models give, and would repeat.


def holder(agent: str, person: str | None) -> str:
    """Name whose held calls or open sessions are counted together, to begin a sentence."""
    return f"The agent {agent}, as used by {person}," if person else f"The agent {agent}"
