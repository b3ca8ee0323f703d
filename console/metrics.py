"""`/metrics`, for Prometheus."""

from django.http import HttpRequest, HttpResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from console.api.common import Bearer, problem
from tooling import runtime
from tooling.core.errors import Problem

ACCESS = Bearer("metrics", right="read")


async def scrape(request: HttpRequest) -> HttpResponse:
    try:
        await ACCESS(request)
    except Problem as refusal:
        return problem(refusal.status, str(refusal))
    return HttpResponse(await runtime.blocking(generate_latest), CONTENT_TYPE_LATEST)
