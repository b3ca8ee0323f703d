"""The stage between a tool's answer and everyone who reads it: the agent, a script and the ledger."""

from tooling.calls import agent_copies, redacted_copies
from tooling.core import jsontext, limits
from tooling.core.errors import AttemptError, NoAnswer
from tooling.core.jsontext import Json
from tooling.core.python_tools import text_result
from tooling.ledger import receipts
from tooling.ledger.receipts import StoredResult
from tooling.runtime import large_values
from tooling.upstreams.drivers import Attempt

ERROR_CHARACTERS = 1000


async def process_result(attempt: Attempt, result: Json) -> StoredResult:
    """Return the copy that the agent gets and the copy that the ledger keeps. Raise NoAnswer past the size limit."""
    # The result is also searched for whatever was masked in the arguments, or in a script's inner calls.
    if attempt.masked_values or jsontext.is_large([result, attempt.arguments]):
        return await large_values.run_on_result(_prepare, attempt, result)
    return _prepare(attempt, result)


def _prepare(attempt: Attempt, result: Json) -> StoredResult:
    encoded = jsontext.encode(result)
    if len(encoded) > limits.RESULT_BYTES:
        raise NoAnswer("The result is past the limit of 16 MiB.", "limit_exceeded")
    masked = agent_copies.result(attempt, result)
    if masked is not result:
        result, encoded = masked, jsontext.encode(masked)
    redacted = redacted_copies.result(attempt, result, encoded.decode())
    return receipts.prepare_result(attempt.receipt, result, encoded, redacted)


def process_error(attempt: Attempt, error: AttemptError) -> str:
    """Return the message of a failed attempt, masked, redacted and shortened for its receipt."""
    return error_message(redacted_copies.result(attempt, text_result(agent_copies.error(attempt, str(error)))))


def masked_changes(attempt: Attempt) -> Json:
    """Return the change that records on the receipt what was masked, if anything was."""
    return {"masked": attempt.mask_counts} if attempt.mask_counts else {}


def error_message(result: Json) -> str:
    """Return the start of a result's first text block."""
    texts = (block.get("text") for block in result.get("content", ()) if isinstance(block, dict))
    first = next((text for text in texts if isinstance(text, str)), "The tool reported an error.")
    return jsontext.storable(first, ERROR_CHARACTERS)
