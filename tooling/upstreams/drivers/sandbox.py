"""The driver for dynamic tools, whose frozen source runs in the sandbox."""

import asyncio
from typing import Any

from tooling.core.errors import NoAnswer
from tooling.core.jsontext import Json
from tooling.core.python_tools import text_result, to_result
from tooling.core.snapshot import Manifest
from tooling.core.validation import Validator
from tooling.runtime import sandbox
from tooling.runtime.cache import Cache
from tooling.runtime.sandbox import Owner, SandboxError
from tooling.upstreams.drivers.base import Attempt, Driver
from tooling.upstreams.mcp import BeforeSending

_validators: Cache[Validator] = Cache("output_validator", 1024)


class SandboxDriver(Driver):
    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json:
        owner = Owner(attempt.receipt.agent, attempt.receipt.session_id)
        try:
            async with asyncio.timeout(attempt.seconds_left):
                return to_result(await output(owner, attempt.manifest, attempt.arguments, None, before_sending))
        except TimeoutError:
            message = f"No sandbox worker was free within {attempt.manifest.deadline:g} seconds."
            raise NoAnswer(message, "timeout") from None
        except SandboxError as error:
            if error.code != "tool_error":
                raise
            return text_result(str(error), error=True)


async def output(
    owner: Owner,
    manifest: Manifest,
    arguments: Json,
    seconds: float | None = None,
    before_start: BeforeSending | None = None,
) -> Any:
    """Run a dynamic tool and return its value. Raise SandboxError unless that fits its output schema."""
    value = (await sandbox.execute(owner, manifest.binding["source"], arguments, seconds, before_start)).value
    validator = _validators.make(manifest.id, lambda: Validator(manifest.binding["output_schema"]))
    if problems := validator.problems(value):
        raise SandboxError("\n- ".join(["The tool's output does not fit its output schema:", *problems]), "tool_error")
    return value
