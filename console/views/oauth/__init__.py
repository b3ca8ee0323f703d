"""The authorization server, through which a person signs their MCP client in."""

from django.urls import URLPattern, path

from console.views.oauth import connect, consent, protocol

routes: list[URLPattern] = [
    path(".well-known/oauth-protected-resource", protocol.resource_metadata, name="oauth-resource-root"),
    path(".well-known/oauth-protected-resource/mcp", protocol.resource_metadata, name="oauth-resource"),
    path(".well-known/oauth-authorization-server", protocol.server_metadata, name="oauth-server"),
    path(".well-known/oauth-authorization-server/mcp", protocol.server_metadata, name="oauth-server-mcp"),
    path("oauth/authorize", consent.authorize, name="oauth-authorize"),
    path("oauth/token", protocol.token, name="oauth-token"),
    path("oauth/revoke", protocol.revoke, name="oauth-revoke"),
    path("oauth/register", protocol.register, name="oauth-register"),
    path("oauth/connect", connect.authorize, name="oauth-connect"),
    path("oauth/connect/key", connect.key, name="oauth-connect-key"),
    path("toolcrib.pyz", connect.download, name="oauth-connect-download"),
]
