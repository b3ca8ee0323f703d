"""Work on large values off the event loop, one piece at a time for each caller and stage.

Python runs one thread at a time, so threads add no speed here. They let the loop run in between, and taking turns
bounds both the threads and the memory that one caller can occupy.
"""

import asyncio
import contextvars
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

from tooling.core import jsontext
from tooling.runtime import concurrency

if TYPE_CHECKING:
    from tooling.models import Receipt, Session

T = TypeVar("T")


class Stage(Enum):
    """Each stage has turns of its own, so that a call in one never waits for itself in another."""

    REQUEST = auto()
    LOOKUP = auto()  # reading a receipt, whose size is not known beforehand
    ADMISSION = auto()
    RULES = auto()
    DOWNLOAD = auto()
    RESULT = auto()
    ENCODING = auto()
    DATABASE = auto()  # reading or writing a value that is known to be large
    THREAD = auto()  # held only while a function runs, often inside the turn of another stage


DOWNLOADS = 4  # of one caller at once

_threads = ThreadPoolExecutor(4, "large-values")
_turns: weakref.WeakValueDictionary[tuple[Stage, str], asyncio.Semaphore] = weakref.WeakValueDictionary()


def turn(stage: Stage, caller: str) -> asyncio.Semaphore:
    """Return the semaphore that a caller's work at this stage must hold."""
    return _turns.setdefault((stage, caller), asyncio.Semaphore(DOWNLOADS if stage == Stage.DOWNLOAD else 1))


def caller_of(agent: str, person: str | None) -> str:
    return f"{agent}/{person or ''}"


def caller_behind(record: "Session | Receipt") -> str:
    """Return the caller whose session or call this is."""
    return caller_of(record.agent, record.person)


async def in_thread(caller: str, function: Callable[..., T], *args: Any) -> T:
    """Run a function on a thread, after the caller's earlier ones."""
    loop, held = asyncio.get_running_loop(), turn(Stage.THREAD, caller)
    await held.acquire()
    work = _submit(function, *args)
    # A thread cannot be cancelled, so the turn lasts as long as the work, and not only as long as this wait.
    work.add_done_callback(lambda _: loop.call_soon_threadsafe(held.release))
    return await asyncio.wrap_future(work)


async def in_thread_without_turn(function: Callable[..., T], *args: Any) -> T:
    """Run a function on a thread, beside the caller's other work. The caller must hold a stage's turn."""
    return await asyncio.wrap_future(_submit(function, *args))


def _submit(function: Callable[..., T], *args: Any) -> Future[T]:
    context = contextvars.copy_context()
    context.run(jsontext.in_parts.set, True)
    return _threads.submit(context.run, function, *args)


async def run_if_large(caller: str, value: Any, function: Callable[..., T], *args: Any) -> T:
    """Run a function whose cost grows with `value`: on a thread if that is large, and otherwise at once."""
    return await in_thread(caller, function, *args) if jsontext.is_large(value) else function(*args)


async def run_db(caller: str, is_large: bool, function: Callable[..., T], *args: Any) -> T:
    """Run a database function. If its values are large, it takes none of the call path's threads."""
    if not is_large:
        return await concurrency.run_db(function, *args)
    # Not the THREAD turn: work on the slow threads, such as an approval, may be waiting for that one.
    async with turn(Stage.DATABASE, caller):
        return await concurrency.run_db_slow(function, *args)


async def run(stage: Stage, caller: str, function: Callable[..., T], *args: Any) -> T:
    """Wait for the caller's turn, and run a function on a thread."""
    async with turn(stage, caller):
        return await in_thread(caller, function, *args)


async def parse(caller: str, body: bytes) -> Any:
    """Parse a request's JSON."""
    if len(body) <= jsontext.LARGE_BYTES:
        return jsontext.loads(body)
    return await run(Stage.REQUEST, caller, jsontext.loads, body)


async def encode(value: Any, caller: str = "") -> bytes:
    """Encode JSON, by default as the caller whose attempt this task is making."""
    if not jsontext.is_large(value):
        return jsontext.encode(value)
    attempt = _attempt.get()
    return await run(Stage.ENCODING, caller or (attempt.caller if attempt else ""), jsontext.encode, value)


class _AttemptTurns:
    """The turn that one attempt holds: first to download its result, and then to work on it until it is stored."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.task = asyncio.current_task()
        self._stage: Stage | None = None
        self._held: asyncio.Semaphore | None = None

    async def advance(self, stage: Stage) -> None:
        if self._stage not in (stage, Stage.RESULT):
            wanted = turn(stage, self.caller)
            await wanted.acquire()
            self.release()
            self._stage, self._held = stage, wanted

    def release(self) -> None:
        if self._held:
            self._held.release()
        self._stage = self._held = None


_attempt: contextvars.ContextVar[_AttemptTurns | None] = contextvars.ContextVar("attempt_turns", default=None)


@contextmanager
def attempting(caller: str) -> Iterator[None]:
    """Mark the block that sends a call and stores its result. A turn that its result takes lasts until the end."""
    turns = _AttemptTurns(caller)
    token = _attempt.set(turns)
    try:
        yield
    finally:
        _attempt.reset(token)
        turns.release()


def _own_attempt() -> _AttemptTurns | None:
    turns = _attempt.get()
    return turns if turns and turns.task is asyncio.current_task() else None  # A task that it started may outlive it.


async def wait_to_download() -> None:
    """Wait, within an attempt, until the rest of a large result may be read."""
    if turns := _own_attempt():
        await turns.advance(Stage.DOWNLOAD)


def release_turn() -> None:
    """Give up the attempt's turn, because the large message that took it was not its result."""
    if turns := _own_attempt():
        turns.release()


async def run_on_result(function: Callable[..., T], *args: Any) -> T:
    """Run a function of a large result on a thread."""
    if (turns := _own_attempt()) is None:
        return await run(Stage.RESULT, "", function, *args)
    await turns.advance(Stage.RESULT)
    return await in_thread(turns.caller, function, *args)


async def parse_result(data: bytes, function: Callable[..., T], *args: Any) -> T:
    """Run a function that parses these bytes of an upstream's, on a thread if they are large."""
    return await run_on_result(function, *args) if len(data) > jsontext.LARGE_BYTES else function(*args)
