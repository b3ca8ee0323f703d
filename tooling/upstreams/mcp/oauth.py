"""An upstream's OAuth tokens. The SDK gets, stores and refreshes them."""

from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import httpx2
from mcp.client import oauth
from mcp.shared.inbound import MCP_METHOD_HEADER

from tooling.core import jsontext
from tooling.core.config_schema import OAuthSpec
from tooling.core.errors import NotSent, RequestError, SignInNeeded
from tooling.runtime.http_client import guarded_session
from tooling.upstreams.mcp.target import Route

DOCUMENT_BYTES = 256 * 1024


class NoAccessToken(NotSent):
    """The provider failed to give a token, for some other cause than a missing or expired grant."""


class Grants:
    """Gets access tokens for upstreams, and runs their browser sign-ins."""

    def __init__(self, store: oauth.OAuthStore, redirect_uri: str) -> None:
        self._store = store
        self._redirect_uri = redirect_uri
        self._known: dict[str, tuple[object, oauth.OAuthApp]] = {}

    async def token(self, route: Route, rejected: str | None = None, challenge: oauth.Challenge | None = None) -> str:
        """Return an access token. If `rejected` is given, return a different one."""
        try:
            token = await self._auth(route).get_access_token(rejected_token=rejected, challenge=challenge)
        except oauth.AuthorizationRequiredError:
            raise SignInNeeded("Sign-in needed: an admin must sign in to this upstream in the console.") from None
        except (oauth.OAuthError, ValueError) as error:
            raise NoAccessToken(f"No access token could be had for the upstream ({_cause(error)}).") from None
        route.secrets.add(token)
        return token

    async def start(self, route: Route, login: str) -> str:
        """Start a browser sign-in, and return the URL to send the browser to."""
        with _signing_in(route):
            return (await self._auth(route).start_authorization(session_id=login)).url

    async def finish(self, route: Route, callback_url: str, login: str) -> None:
        """Finish a browser sign-in, and store its tokens."""
        with _signing_in(route):
            await self._auth(route).finish_authorization(callback_url, session_id=login)

    def _auth(self, route: Route) -> oauth.UserAuth:
        """Return the SDK's token holder for this upstream and principal. It is rebuilt when the settings change."""
        url = route.spec.address or ""
        spec = route.spec.oauth or OAuthSpec()
        is_rest_api = bool(route.spec.openapi)
        made_for, app = self._known.get(route.name, (None, None))
        if app is None or made_for != (url, spec, is_rest_api):
            transport = _GuardedForRestApi if is_rest_api else _Guarded
            app = oauth.OAuthApp(
                "Toolcrib",
                store=self._store,
                server_settings={url: self._settings(spec, is_rest_api)},
                http_client_factory=lambda: httpx2.AsyncClient(transport=transport(), trust_env=False),
            )
            self._known[route.name] = (url, spec, is_rest_api), app
        # The SDK remembers a refusal for a while, by account. A corrected secret must not have to wait for that.
        account = jsontext.digest(spec.client_secret) if spec.grant == "client_credentials" else None
        user_id = f"{route.name}/{route.principal}" if route.principal else route.name
        return app.auth(url, user_id=user_id, account=account)

    def _settings(self, spec: OAuthSpec, is_rest_api: bool) -> oauth.ServerSettings:
        client = None
        if spec.issuer and spec.client_id:
            client = oauth.RegisteredClient(
                issuer=spec.issuer, client_id=spec.client_id, client_secret=spec.client_secret
            )
        if spec.grant == "client_credentials":
            # An MCP server must list the client's issuer in its metadata. A REST API seldom has any.
            issuer = spec.issuer if is_rest_api else None
            return oauth.ServerSettings(
                client=client, issuer=issuer, grant=oauth.client_credentials, scopes=spec.scopes or []
            )
        return oauth.ServerSettings(
            client=client,
            issuer=spec.issuer,
            scopes=spec.scopes,
            redirect_uri=self._redirect_uri,
            allow_fixed_redirect_uri="{issuer_hash}" not in self._redirect_uri,
        )


@contextmanager
def _signing_in(route: Route) -> Iterator[None]:
    """Require a browser grant, and turn the SDK's errors into ones that are safe to show."""
    if not route.spec.oauth or route.spec.oauth.grant != "browser":
        raise RequestError('This upstream has no sign-in. Give it oauth = { grant = "browser" } first.')
    try:
        yield
    except (oauth.OAuthError, ValueError) as error:
        raise RequestError(f"Signing in to the upstream failed ({_cause(error)}).") from None


def _cause(error: Exception) -> str:
    """Name an OAuth error's cause briefly. The SDK's full messages are not used, because they quote addresses."""
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return "its provider registers no clients by itself, so give oauth an issuer and a client_id"
    if isinstance(error, oauth.OAuthError):
        return (error.error_code or error.reason).replace("_", " ")
    return "its oauth settings are not valid"


class _Guarded(httpx2.AsyncBaseTransport):
    """Sends the SDK's discovery and token requests, whose addresses the upstream chooses, through the address guard."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread() or None
        content = b""
        # aiohttp undoes any compression, so the SDK must neither ask for it nor hear of it.
        headers = {name: value for name, value in request.headers.items() if name != "accept-encoding"}
        try:
            async with (
                guarded_session() as http,
                http.request(request.method, str(request.url), headers=headers, data=body) as response,
            ):
                limit = 0 if response.content_type == "text/event-stream" else DOCUMENT_BYTES
                while len(content) < limit and (chunk := await response.content.readany()):
                    content += chunk
        except (aiohttp.ClientError, OSError):
            raise httpx2.TransportError("the request failed") from None
        kept = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=kept, stream=httpx2.ByteStream(content))


class _GuardedForRestApi(_Guarded):
    """Holds back the MCP request with which the SDK asks for a challenge. A REST API could take a POST as a write."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if MCP_METHOD_HEADER in request.headers:
            return httpx2.Response(404, stream=httpx2.ByteStream(b""))
        return await super().handle_async_request(request)
