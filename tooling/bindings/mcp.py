"""Run a call on an MCP server, and poll the task that it may answer with."""

from tooling import upstreams
from tooling.bindings.job import Job
from tooling.core.errors import NoAnswer, Rejected
from tooling.core.jsontext import Json
from tooling.core.python_tools import Pending


async def attempt(job: Job) -> Json | Pending:
    if job.receipt.parked:
        return await _task(job, await _request(job, "tasks/get", {"taskId": job.handle}))
    result = await _request(job, "tools/call", {"name": job.manifest.binding["tool"], "arguments": job.arguments})
    return _pending(result) if result.get("resultType") == "task" else result


async def _request(job: Job, method: str, params: Json) -> Json:
    return await upstreams.request(
        job.world,
        job.manifest.binding["upstream"],
        job.receipt.session_id,
        method,
        params,
        timeout=job.seconds_left,
        caller=job.caller,
        input_schema=job.manifest.definition["inputSchema"] if method == "tools/call" else None,
        before_sending=job.confirm_claim,
    )


def _pending(task: Json) -> Pending:
    if not isinstance(task.get("taskId"), str):
        raise NoAnswer("The upstream answered with a task that has no id.")
    interval = task.get("pollIntervalMs")
    return Pending(task["taskId"], interval / 1000 if isinstance(interval, int) and 0 < interval < 3_600_000 else 1)


async def _task(job: Job, task: Json) -> Json | Pending:
    status, result, error = task.get("status"), task.get("result"), task.get("error")
    if status == "completed" and isinstance(result, dict) and isinstance(result.get("content"), list):
        return {key: value for key, value in result.items() if key != "resultType"}
    if status in ("failed", "cancelled"):
        cause = error.get("message") if isinstance(error, dict) else status
        raise Rejected(f"The upstream's task ended: {cause}", "tool_error")
    if status == "input_required" and job.caller and isinstance(task.get("inputRequests"), dict):
        responses = await job.caller.ask(task["inputRequests"])
        await _request(job, "tasks/update", {"taskId": job.handle, "inputResponses": responses})
    return _pending(task | {"taskId": job.handle})
