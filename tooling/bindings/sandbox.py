from tooling.bindings.job import Job
from tooling.core.jsontext import Json
from tooling.core.python_tools import Pending


async def attempt(job: Job) -> Json | Pending:
    raise NotImplementedError
