"""What every page shares: its access check, its navigation and banners, and how an error is shown."""

import contextlib
import functools
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from django.contrib import messages
from django.contrib.auth.views import redirect_to_login
from django.db.models import Count
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.http.response import HttpResponseBase
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django.utils.cache import add_never_cache_headers, patch_vary_headers
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect, push_url, reswap, retarget
from django_htmx.middleware import HtmxDetails

from console.presenters import held_calls
from console.views import errors
from tooling.accounts import users
from tooling.config import snapshot_store
from tooling.core.errors import RequestError
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.models import Person, Receipt

PUBLIC = None  # in place of a right, for a page that needs no login
_OPEN_TO_ONE_TIME_PASSWORDS = ("account", "account-password")


class PageRequest(HttpRequest):
    """A request as the middleware leaves it, for type checking."""

    user: Person
    htmx: HtmxDetails


View = Callable[..., HttpResponseBase]


def page(right: Right | None, *methods: str) -> Callable[[View], View]:
    """Declare the right that a view needs and the methods that it accepts (GET by default).

    A `RequestError` raised in the view is shown to the user.
    """
    allowed = methods or ("GET",)

    def guard(view: View) -> View:
        def respond(request: PageRequest, **parts: Any) -> HttpResponseBase:
            if request.method not in allowed and not (request.method == "HEAD" and "GET" in allowed):
                return HttpResponseNotAllowed(allowed)
            if right is not PUBLIC and not request.user.is_authenticated:
                return _to_login(request)
            if right is not PUBLIC and _must_choose_password(request):
                return _to_password_form(request)
            try:
                if right is not PUBLIC:
                    users.require(request.user, right)
                if any("\0" in text for text in (request.path, *request.GET.values(), *request.POST.values())):
                    raise RequestError("The request holds a NUL character. Remove it and try again.")
                return view(request, **parts)
            except RequestError as error:
                return error_response(request, error)

        @functools.wraps(view)
        def guarded(request: PageRequest, **parts: Any) -> HttpResponseBase:
            response = respond(request, **parts)
            add_never_cache_headers(response)
            patch_vary_headers(response, ["HX-Request"])
            return response

        vars(guarded).update(right=right, methods=allowed)
        return guarded

    return guard


def _to_login(request: PageRequest) -> HttpResponse:
    """Redirect to the login page, which will lead back to where the user was."""
    if not request.htmx:
        return redirect_to_login(request.get_full_path() if request.method == "GET" else reverse("overview"))
    return_to = request.htmx.current_url_abs_path or reverse("overview")
    response = HttpResponseClientRedirect(redirect_to_login(return_to).url)
    response.status_code = 401
    return response


def _must_choose_password(request: PageRequest) -> bool:
    route = request.resolver_match.view_name if request.resolver_match else ""
    return request.user.password_is_temporary and route not in _OPEN_TO_ONE_TIME_PASSWORDS


def _to_password_form(request: PageRequest) -> HttpResponse:
    """Redirect to the form that replaces a one-time password, which will lead on to the page that was asked for."""
    is_page = request.method == "GET" and not request.htmx
    url = reverse("account", query={"next": request.get_full_path() if is_page else reverse("overview")})
    return redirect_back(request, to=url)


def error_response(request: PageRequest, error: RequestError) -> HttpResponse:
    """Show an error as a page or, over htmx, as a toast, so that whatever was typed into the page stays."""
    if not request.htmx:
        return errors.error_page(request, error.status, str(error))
    toast = render(request, "parts/toast.html", {"text": str(error), "level": "error"}, status=error.status)
    toast["HX-Reselect"] = ".toast"
    return push_url(reswap(retarget(toast, "#toasts"), "beforeend"), False)


def redirect_back(request: PageRequest, message: str = "", to: str = "") -> HttpResponse:
    """Finish a POST: show a success message, and redirect to `to` or else to the page that sent the form."""
    if message:
        messages.success(request, message)
    url = to or _referring_page(request)
    return HttpResponseClientRedirect(url) if request.htmx else HttpResponseRedirect(url)


def _referring_page(request: PageRequest) -> str:
    """Return the page that the request came from, or the overview if that is another site's."""
    url = request.headers.get("HX-Current-URL") or request.headers.get("Referer", "")
    if url_has_allowed_host_and_scheme(url, request.get_host()):
        return url.partition("#")[0]
    return reverse("overview")


class Link(NamedTuple):
    """An entry of the navigation, and the right that it takes to see it."""

    title: str
    route: str
    right: Right = Right.READ


class NavigationItem(NamedTuple):
    """A `Link` as one request shows it."""

    title: str
    url: str
    is_current: bool
    waiting: int | None


_OWN_PAGE = Link("Your page", "me", Right.OWN)
MEMBER_NAVIGATION = {"": (_OWN_PAGE, Link("Connections", "connections-list", Right.OWN))}
NAVIGATION = {
    "": (Link("Overview", "overview"), Link("Inbox", "inbox"), Link("Reconcile", "reconcile"), _OWN_PAGE),
    "Audit": (
        Link("Sessions", "sessions-list"),
        Link("Receipts", "receipts-list"),
        Link("Why not?", "why"),
        Link("Audit log", "audit"),
    ),
    "Catalog": (
        Link("Tools", "tools-list"),
        Link("Upstreams", "upstreams-list"),
        Link("Groups", "groups-list"),
        Link("Missed searches", "searches-list"),
        Link("Checks", "checks-list"),
        Link("Dynamic tools", "dynamic-list"),
    ),
    "Control": (
        Link("Agents", "agents-list"),
        Link("Rules", "rules-list"),
        Link("Pauses", "pauses-list"),
        Link("Notifications", "notices-list"),
        Link("Configuration", "config-list"),
        Link("People", "people-list", Right.ADMINISTER),
    ),
}


def waiting_counts(person: Person) -> dict[str, int]:
    """Count the calls that wait in the queues that this person sees, by each queue's address."""
    own, others = held_calls.self_decided(person)
    counts = {"me": len(own)}
    if Right.READ in person.rights:
        waiting = Receipt.objects.filter(state__in=(State.HELD, State.UNKNOWN)).values_list("state")
        by_state = dict(waiting.annotate(Count("id")))
        counts["inbox"] = max(by_state.get(State.HELD, 0) - len(others), 0)
        counts["reconcile"] = by_state.get(State.UNKNOWN, 0)
    return {reverse(route): count for route, count in counts.items()}


def _section(route: str) -> str:
    return route.partition("-")[0]


def context(request: HttpRequest) -> dict[str, Any]:
    """Provide what `base.html` needs. The costly values are functions, so a fragment does not pay for them."""
    user = getattr(request, "user", None)
    rights = user.rights if isinstance(user, Person) else frozenset()
    current_route = request.resolver_match.view_name if request.resolver_match else ""
    counts = functools.cache(lambda: waiting_counts(user) if isinstance(user, Person) else {})
    snapshot = functools.cache(snapshot_store.get_fresh)
    may_read = Right.READ in rights
    queue_url = reverse("inbox" if may_read else "me")

    def item(link: Link) -> NavigationItem:
        url = reverse(link.route)
        return NavigationItem(link.title, url, _section(link.route) == _section(current_route), counts().get(url))

    def navigation() -> list[tuple[str, list[NavigationItem]]]:
        sections = NAVIGATION if may_read else MEMBER_NAVIGATION
        return [(title, [item(link) for link in links if link.right in rights]) for title, links in sections.items()]

    return {
        "may": dict.fromkeys(rights, True),
        "current_route": current_route,
        "navigation": navigation,
        "held_count": lambda: counts().get(queue_url),
        "queue_url": queue_url,
        "pauses_in_force": lambda: snapshot().pauses if may_read else (),
        "config_fault": lambda: snapshot().fault if may_read else None,
    }


class TimeZoneMiddleware:
    """Shows times in the browser's time zone, which `console.js` stores in a cookie."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        zone = None
        with contextlib.suppress(KeyError, ValueError, OSError):
            zone = zoneinfo.ZoneInfo(unquote(request.COOKIES["toolcrib_zone"]))
        with timezone.override(zone):
            return self._get_response(request)
