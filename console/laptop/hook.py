"""`toolcrib hook`: send an application's hook to the gateway, and print the answer."""

import json
import os
import time

from console.laptop import Failure, Json, outages, payloads, stored, transport

# The seconds that each application gives a hook by default. Cursor states none, and opencode has none.
DEFAULT_TIMEOUTS = {"claude-code": 600, "codex": 600, "gemini": 60, "cursor": 30, "copilot": 30, "opencode": 600}
ANSWER_SECONDS = 35  # The gateway answers a held call every 25 s.
REPORT_ANSWER_SECONDS = 5  # for the answer to a hook that no tool waits for
DENY = 2  # the exit status that every application takes as a denial
USAGE = f"""\
Usage: toolcrib hook CLIENT [--timeout SECONDS] [--url URL]

  Send a coding agent's hook from standard input to the gateway, and print the answer.

  CLIENT is one of {", ".join(DEFAULT_TIMEOUTS)}.
  The address and the key come from TOOLCRIB_URL and TOOLCRIB_KEY, or from what `toolcrib connect` stored.

Options:
  --timeout SECONDS  The time that the application gives this hook, if that is not its default.
  --url URL          The gateway's address, whatever TOOLCRIB_URL says.
"""


class _Hook:
    """One run of the command."""

    def __init__(self, words: list[str]) -> None:
        self.started = time.monotonic()
        self.client = words[0] if words else ""
        options = dict(zip(words[1::2], words[2::2], strict=False))
        if self.client not in DEFAULT_TIMEOUTS or len(words) % 2 == 0 or options.keys() - {"--timeout", "--url"}:
            raise Failure(USAGE)
        seconds = options.get("--timeout", str(DEFAULT_TIMEOUTS[self.client]))
        if not seconds.replace(".", "", 1).isdecimal() or not 0 < float(seconds) <= 86400:
            raise Failure("--timeout takes a number of seconds, up to 86400.")
        self.timeout, self.url = float(seconds), options.get("--url", "")
        self.payload: Json = {}
        self.gateway: outages.Gateway | None = None
        self.should_send_kept = False  # whether there is reason to think that the gateway is up

    def seconds_left(self) -> float:
        """Return the time until our own deadline. It is before the application's, at which the call would run."""
        return max(self.timeout - 5, self.timeout * 0.8) - (time.monotonic() - self.started)

    def answer(self) -> bytes:
        """Return what to print, or raise."""
        self.payload = transport.call_with_timeout(min(self.seconds_left(), ANSWER_SECONDS), _read_payload)
        sender = payloads.sender(self.client, self.payload)
        if sender != self.client and payloads.has_own_hook(sender, self.payload):
            return self.no_objection()
        gateway = self.gateway = outages.Gateway(*stored.connection(self.url))
        facts = transport.call_with_timeout(self.seconds_left(), lambda: payloads.local_facts(sender, self.payload))
        self.payload["toolcrib"] = facts | {"timeout": self.timeout}
        return self._ask(gateway) if payloads.is_before_tool(self.payload) else self._report(gateway)

    def no_objection(self) -> bytes:
        return payloads.no_objection(payloads.sender(self.client, self.payload), self.payload)

    def _post(self, gateway: outages.Gateway, seconds: float) -> transport.Answer:
        body = payloads.encode(self.payload)
        if len(body) > payloads.MAX_BODY_BYTES:
            raise Failure("The tool's input is over Toolcrib's limit of 4 MiB. Do it in smaller steps.")
        answer = gateway.post(self.client, body, min(seconds, self.seconds_left()))
        if answer.status != 200:
            raise Failure(outages.explain(answer, gateway.address))
        # An application would take a proxy's page, or any other server's JSON, for no objection.
        is_ours = answer.headers.keys() & {"toolcrib-on-outage", "toolcrib-error"} and _is_object(answer.body)
        if not is_ours and payloads.is_before_tool(self.payload):
            raise Failure(f"The answer from {gateway.address.url} is not Toolcrib's.")
        self.should_send_kept = True
        return answer

    def _ask(self, gateway: outages.Gateway) -> bytes:
        """Return the decision on a call, after waiting for it if the call is held."""
        try:
            answer = self._post(gateway, ANSWER_SECONDS)
        except transport.Outage as outage:
            allowed = gateway.allows_calls_in_outage()
            is_kept = gateway.keep(self.client, self.payload, ran=allowed)
            if allowed and is_kept:
                return self.no_objection()
            advice = "This machine has no room to record more calls." if allowed else "Try again when it is back."
            raise Failure(f"{outage} {advice}") from None
        while (receipt := answer.headers.get("toolcrib-waiting")) and self.seconds_left() > 0:
            asked = time.monotonic()
            self.payload["toolcrib"] |= {"receipt": receipt, "waited": round(asked - self.started, 3)}
            try:
                answer = self._post(gateway, ANSWER_SECONDS)
            except transport.Outage:
                pass  # The call still needs its approval, whatever the setting for outages.
            if "toolcrib-waiting" in answer.headers:
                time.sleep(max(min(asked + 1 - time.monotonic(), self.seconds_left()), 0))
        return answer.body

    def _report(self, gateway: outages.Gateway) -> bytes:
        """Send a hook that no tool waits for."""
        # A result must not overtake its call, which may be among the kept hooks.
        if (
            payloads.is_about_tool(self.payload)
            and gateway.kept()
            and gateway.keep(self.client, self.payload, ran=True)
        ):
            self.should_send_kept = True
            return self.no_objection()
        try:
            # The gateway denies a request that it has not read, and after a tool a denial would replace the result.
            if (answer := self._post(gateway, REPORT_ANSWER_SECONDS)).real_status != 200:
                raise Failure(outages.explain(answer, gateway.address))
        except transport.Outage:
            gateway.keep(self.client, self.payload, ran=True)
        return self.no_objection()


def _read_payload() -> Json:
    parts = []
    while part := os.read(0, 1024 * 1024):
        parts.append(part)
    try:
        payload = json.loads(b"".join(parts).decode("utf-8-sig" if parts[0][:1] == b"\xef" else "utf-8", "replace"))
    except (ValueError, IndexError, RecursionError):
        payload = None
    if not isinstance(payload, dict):
        raise Failure("The hook's input is not a JSON object.")
    return payload


def _is_object(body: bytes) -> bool:
    try:
        return isinstance(json.loads(body), dict)
    except ValueError:
        return False


def _write(stream: int, data: bytes) -> None:
    with open(stream, "wb", closefd=False) as file:
        file.write(data)


def _run(words: list[str]) -> int:
    if {"-h", "--help"} & set(words):
        _write(1, USAGE.encode())
        return 0
    hook = None
    try:
        hook = _Hook(words)
        answer = hook.answer()
    except (Exception, KeyboardInterrupt) as error:
        # Only a Failure's text is known to be free of the key.
        reason = str(error) if isinstance(error, Failure) else f"The hook failed with {type(error).__name__}."
        if hook is None or payloads.is_before_tool(hook.payload):
            _write(
                2, f"Toolcrib refused this call, because it could not be checked. {reason}\n".encode(errors="replace")
            )
            return DENY
        _write(2, f"Toolcrib did not record this. {reason}\n".encode(errors="replace"))
        answer = hook.no_objection()
    _write(1, answer)
    if hook.gateway and hook.should_send_kept:
        try:
            hook.gateway.send_kept_in_background()
        except OSError:
            pass  # The answer stands, and the next hook tries again.
    return 0


def main(words: list[str]) -> None:
    """Run the command, and end the process at once: a thread may still be waiting on the network."""
    status = DENY
    try:
        status = _run(words)
    finally:
        os._exit(status)
