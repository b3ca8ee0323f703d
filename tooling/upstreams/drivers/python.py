"""The driver for modules of Python tools, built-in ones included."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tooling.config import registry
from tooling.core import jsontext
from tooling.core.config_schema import BUILTIN_GROUPS, UpstreamSpec
from tooling.core.errors import AttemptError, NoAnswer, NotSent, RequestError
from tooling.core.jsontext import Json
from tooling.core.python_tools import (
    Function,
    Pending,
    PythonTool,
    ToolContext,
    ToolError,
    context_parameter,
    text_result,
    to_result,
)
from tooling.core.snapshot import Offer
from tooling.core.tool_definitions import are_equivalent
from tooling.core.validation import place
from tooling.runtime import large_values
from tooling.upstreams import connections, probes, python_modules
from tooling.upstreams.drivers.base import Attempt, Driver, ToolListing
from tooling.upstreams.drivers.tool_state import StateLease
from tooling.upstreams.mcp import BeforeSending, Route

log = logging.getLogger(__name__)

PRECHECK_SECONDS = 30


class PythonDriver(Driver):
    async def list_tools(self, route: Route, timeout: float) -> ToolListing:
        return ToolListing(registry.offered_by(route.name, await _read_tools(route)), Offer())

    def remedy(self, spec: UpstreamSpec) -> str:
        return "Fix its module, or correct `module`"

    async def probe(self, route: Route, check: str) -> None:
        tools = await _read_tools(route)
        functions = {name: tools[tool].check_fn for tool, name in registry.check_names(route.name, tools).items()}
        if not (function := functions.get(check)):
            raise AttemptError("Its module no longer has this check.")
        await probes.function(function)

    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json | Pending:
        tool = await _find_tool(attempt)
        if attempt.receipt.parked and tool.poll:
            function, arguments = tool.poll, {_handle_parameter(tool.poll): attempt.handle}
        else:
            function, arguments = tool.function, await _bind(tool, attempt)
        deadline = asyncio.timeout(attempt.seconds_left or None)  # With no time left, `before_sending` stops the call.
        try:
            async with deadline:
                value = await _call_with_context(attempt, function, arguments, before_sending)
        except (ToolError, RequestError) as error:
            return text_result(str(error), error=True)
        except AttemptError:
            raise
        except (TimeoutError, python_modules.Exited) as error:
            if deadline.expired():
                message = f"The tool did not finish within {attempt.manifest.deadline:g} seconds."
                raise NoAnswer(message, "timeout") from None
            raise NoAnswer(f"The tool stopped without an answer ({type(error).__name__}).", "tool_error") from None
        except Exception as error:
            log.exception("The tool %s raised, in %s", attempt.receipt.tool, attempt.receipt.id)
            cause = type(error).__name__
            message = f"The tool failed unexpectedly ({cause}). Its operator can find the cause in the log."
            if attempt.receipt.parked:  # That is the poll's failure, and says nothing of the work.
                raise NoAnswer(message) from None
            return text_result(message, error=True)
        if jsontext.is_large(value):
            return await large_values.run_on_result(_to_outcome, attempt, tool, value)
        return _to_outcome(attempt, tool, value)

    async def precheck(self, attempt: Attempt) -> Json | None:
        tool = await _find_tool(attempt)
        arguments = await _bind(tool, attempt)
        if tool.precheck is None:
            return None
        receipt = attempt.receipt
        parameters = inspect.signature(tool.precheck).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        if name := context_parameter(tool.precheck):
            arguments[name] = ToolContext(receipt.session_id, receipt.user, receipt.id, _no_state)
        try:
            async with asyncio.timeout(PRECHECK_SECONDS):
                found = await python_modules.call(tool.precheck, **arguments)
        except (ToolError, RequestError) as error:
            raise AttemptError(str(error), "tool_error") from None
        except Exception as error:
            log.exception("The precheck of %s raised", receipt.tool)
            message = f"The tool's precheck failed unexpectedly ({type(error).__name__})."
            raise AttemptError(message, "tool_error") from None
        if found is False or isinstance(found, str):
            raise AttemptError(found or "The tool's precheck refused the call.", "tool_error")
        return dict(found) if isinstance(found, Mapping) else None


async def _read_tools(route: Route) -> dict[str, PythonTool]:
    tools: dict[str, PythonTool] = await python_modules.call(python_modules.read_tools, route.spec.module)
    return tools


async def _find_tool(attempt: Attempt) -> PythonTool:
    """Return the function behind the manifest, reloading its module if the loaded one does not match."""
    upstream = attempt.receipt.upstream
    name = attempt.manifest.binding["tool"]
    if upstream in BUILTIN_GROUPS:
        return python_modules.last_read(registry.builtin_module(upstream))[name]
    route = connections.route(attempt.snapshot, upstream)
    tool = python_modules.last_read(str(route.spec.module)).get(name)
    if tool is None or not are_equivalent(tool.definition, attempt.manifest.definition):
        try:
            tool = (await _read_tools(route)).get(name)
        except Exception as error:
            raise NotSent(f"The module of {upstream} cannot be loaded ({type(error).__name__}).") from None
    if tool is None or not are_equivalent(tool.definition, attempt.manifest.definition):
        raise NotSent("The tool's definition has changed in its module.", "manifest_changed")
    return tool


async def _bind(tool: PythonTool, attempt: Attempt) -> dict[str, Any]:
    try:
        return await large_values.run_if_large(attempt.caller, attempt.arguments, tool.bind, attempt.arguments)
    except ValidationError as error:  # such as a date, which JSON Schema leaves unchecked
        problems = "; ".join(f"{place(fault['loc'])}: {fault['type']}" for fault in error.errors()[:20])
        raise NotSent(f"The arguments do not fit the tool's types: {problems}", "invalid_arguments") from None


def _handle_parameter(poll: Function) -> str:
    """Return the name under which a poll function takes its handle."""
    return next((name for name in inspect.signature(poll).parameters if name != context_parameter(poll)), "handle")


async def _call_with_context(
    attempt: Attempt, function: Function, arguments: dict[str, Any], before_sending: BeforeSending
) -> Any:
    """Call the function, with a ToolContext if it takes one, and store the state that it leaves."""
    receipt = attempt.receipt
    state = StateLease(receipt)
    try:
        if name := context_parameter(function):
            attempt.masked_values = set()
            arguments[name] = ToolContext(
                receipt.session_id, receipt.user, receipt.id, state.values, attempt.masked_values
            )
            # An async tool could not wait for the state without blocking the loop. Built-in tools keep none.
            if inspect.iscoroutinefunction(function) and receipt.upstream not in BUILTIN_GROUPS:
                await state.acquire()
        await before_sending()
        return await python_modules.call(function, **arguments)
    except asyncio.CancelledError:
        state.discard()  # Its thread may still be changing the values.
        raise
    finally:
        await state.release()


def _to_outcome(attempt: Attempt, tool: PythonTool, value: Any) -> Json | Pending:
    if isinstance(value, Pending) and not tool.poll:
        raise NoAnswer("The tool answered Pending, but has no poll function.", "tool_error")
    try:
        if not isinstance(value, Pending):
            return to_result(value)
        if attempt.receipt.upstream not in BUILTIN_GROUPS:  # A script's handle is known to be JSON, and may be large.
            jsontext.encode(value.handle)
        return Pending(value.handle, float(value.after))
    except Exception:
        raise NoAnswer(f"The tool returned a {type(value).__name__}, which is not JSON.", "tool_error") from None


def _no_state() -> Json:
    raise RuntimeError("a precheck runs before the call is accepted, so it has no state")
