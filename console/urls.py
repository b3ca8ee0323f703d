"""Every route that Django serves, each with a name. `/mcp` and the health routes are in `asgi.py`.

A name starts with its section of the navigation. Configuration entries use `KIND-list`, `KIND-detail`, `KIND-new`,
`KIND-edit` and `KIND-remove`, so that a link can be built from an entry's kind.
"""

from django.urls import URLPattern, URLResolver, include, path, re_path

from console.api import api, metrics, no_such_route
from console.forms import FORMS
from console.views import (
    account,
    agents,
    audit,
    checks,
    config_edit,
    config_files,
    connections,
    credentials,
    dynamic_tools,
    groups,
    inbox,
    login,
    me,
    nav_counts,
    notifications,
    oauth,
    overview,
    pauses,
    receipt_detail,
    receipt_list,
    reconcile,
    rule_editor,
    rules,
    search,
    searches,
    session_evidence,
    session_timeline,
    sessions,
    sso,
    tools,
    upstreams,
    users,
    why_not,
)
from tooling.upstreams.connections import SIGN_IN_PATH


def _config_edit_routes() -> list[URLPattern]:
    """Return the routes that create, edit and remove the entries that have a form."""
    routes = []
    for kind in FORMS:
        singular = kind.removesuffix("s")
        if kind != "tools":  # Tools come from upstreams.
            routes.append(path(f"new/{singular}", config_edit.edit, {"kind": kind}, name=f"{kind}-new"))
        routes.append(path(f"edit/{singular}/<path:name>", config_edit.edit, {"kind": kind}, name=f"{kind}-edit"))
        routes.append(path(f"remove/{singular}/<path:name>", config_edit.remove, {"kind": kind}, name=f"{kind}-remove"))
    return routes


_OAUTH_CALLBACK = SIGN_IN_PATH.removeprefix("/").format(issuer_hash="<issuer_hash>")

pages = [
    path("", overview.overview, name="overview"),
    path("counts", nav_counts.counts, name="counts"),
    path("search", search.search, name="search"),
    path("why", why_not.why, name="why"),
    path("audit", audit.audit, name="audit"),
    # Logging in, and one's own account
    path("login", login.login, name="login"),
    path("login/sso", sso.start, name="login-sso"),
    path("login/sso/done", sso.callback, name="login-sso-callback"),
    path("logout", login.logout, name="logout"),
    path("me", me.show, name="me"),
    path("me/sessions", me.sessions, name="me-sessions"),
    path("me/receipts", me.receipts, name="me-receipts"),
    path("me/keys", me.make_key, name="me-keys"),
    path("account", account.show, name="account"),
    path("account/password", account.change_password, name="account-password"),
    path("account/tokens", account.new_token, name="account-tokens"),
    *connections.routes,
    # Calls
    path("inbox", inbox.inbox, name="inbox"),
    path("inbox/news", inbox.updates, name="inbox-updates"),
    path("inbox/<str:id>", inbox.inbox, name="inbox-detail"),
    path("inbox/<str:id>/decide", inbox.decide, name="inbox-decide"),
    path("reconcile", reconcile.queue, name="reconcile"),
    path("receipts", receipt_list.index, name="receipts-list"),
    path("receipts.csv", receipt_list.export, {"suffix": "csv"}, name="receipts-csv"),
    path("receipts.jsonl", receipt_list.export, {"suffix": "jsonl"}, name="receipts-jsonl"),
    path("receipts/<str:id>", receipt_detail.show, name="receipts-detail"),
    path("receipts/<str:id>/raw", receipt_detail.raw, name="receipts-raw"),
    path("receipts/<str:id>/cancel", receipt_detail.cancel, name="receipts-cancel"),
    path("receipts/<str:id>/reconcile", reconcile.reconcile, name="receipts-reconcile"),
    # Sessions
    path("sessions", sessions.index, name="sessions-list"),
    path("sessions/refresh", sessions.refresh_many, name="sessions-refresh-many"),
    path("sessions/<id>", sessions.show, name="sessions-detail"),
    path("sessions/<id>/served", sessions.served, name="sessions-served"),
    path("sessions/<id>/diff", sessions.revision_diff, name="sessions-diff"),
    path("sessions/<id>/drift", sessions.drift, name="sessions-drift"),
    path("sessions/<id>/timeline", session_timeline.timeline, name="sessions-timeline"),
    path("sessions/<str:session_id>/evidence", session_evidence.evidence, name="sessions-evidence"),
    path("sessions/<id>/refresh", sessions.refresh, name="sessions-refresh"),
    path("sessions/<id>/activate", sessions.activate, name="sessions-activate"),
    path("sessions/<id>/end", sessions.end, name="sessions-end"),
    path("sessions/<id>/grants/<int:number>/revoke", sessions.revoke_grant, name="sessions-revoke-grant"),
    # The catalog
    path("tools", tools.index, name="tools-list"),
    path("tools/<path:name>", tools.show, name="tools-detail"),
    path("effects", tools.set_effects, name="tools-effects"),
    path("upstreams", upstreams.index, name="upstreams-list"),
    path("upstreams/<name>", upstreams.show, name="upstreams-detail"),
    path("upstreams/<name>/changes", upstreams.changes, name="upstreams-changes"),
    path("upstreams/<name>/accept", upstreams.accept, name="upstreams-accept"),
    path("upstreams/<name>/reject", upstreams.reject, name="upstreams-reject"),
    path("upstreams/<name>/review", upstreams.review, name="upstreams-review"),
    path("upstreams/<name>/sign-in", upstreams.sign_in, name="upstreams-sign-in"),
    path(_OAUTH_CALLBACK, upstreams.sign_in_callback, name="upstreams-sign-in-callback"),
    path("groups", groups.index, name="groups-list"),
    path("groups/<name>", groups.show, name="groups-detail"),
    path("groups/<name>/exclude", groups.set_excluded, {"excluded": True}, name="groups-exclude"),
    path("groups/<name>/include", groups.set_excluded, {"excluded": False}, name="groups-include"),
    path("searches", searches.index, name="searches-list"),
    path("searches/keyword", searches.add_keyword, name="searches-keyword"),
    path("checks", checks.index, name="checks-list"),
    path("checks/<name>", checks.show, name="checks-detail"),
    path("checks/<name>/probe", checks.probe, name="checks-probe"),
    path("dynamic", dynamic_tools.index, name="dynamic-list"),
    path("dynamic/promote", dynamic_tools.change, {"action": "promote"}, name="dynamic-promote"),
    path("dynamic/activate", dynamic_tools.change, {"action": "activate"}, name="dynamic-activate"),
    path("dynamic/rollback", dynamic_tools.change, {"action": "rollback"}, name="dynamic-rollback"),
    path("dynamic/withdraw", dynamic_tools.withdraw, name="dynamic-withdraw"),
    path("dynamic/move-sessions", dynamic_tools.move_sessions, name="dynamic-move-sessions"),
    path("dynamic/<path:scope>/<str:name>", dynamic_tools.detail, name="dynamic-detail"),
    *_config_edit_routes(),
    # Control
    path("agents", agents.index, name="agents-list"),
    path("agents/<name>", agents.show, name="agents-detail"),
    path("agents/<name>/keys", agents.make_key, name="agents-keys"),
    path("rules", rules.index, name="rules-list"),
    path("rules/<name>", rules.show, name="rules-detail"),
    path("new/rule", rule_editor.edit, name="rules-new"),
    path("rules/<name>/edit", rule_editor.edit, name="rules-edit"),
    path("rules/<name>/remove", rule_editor.remove, name="rules-remove"),
    path("pauses", pauses.index, name="pauses-list"),
    path("pauses/pause", pauses.pause, name="pauses-pause"),
    path("pauses/resume", pauses.resume, name="pauses-resume"),
    path("notices", notifications.index, name="notices-list"),
    path("new/notice", notifications.save, name="notices-new"),
    path("notices/<str:name>", notifications.show, name="notices-detail"),
    path("notices/<str:name>/test", notifications.send_test, name="notices-test"),
    path("notices/<str:name>/remove", notifications.remove, name="notices-remove"),
    path("config", config_files.index, name="config-list"),
    path("config.toml", config_files.download, name="config-download"),
    path("config/undone/<int:number>/restore", config_files.restore, name="config-restore"),
    path("people", users.index, name="people-list"),
    path("new/user", users.add, name="people-new"),
    path("people/<name>", users.show, name="people-detail"),
    path("people/<name>/edit", users.edit, name="people-edit"),
    path("people/<name>/activate", users.set_active, {"active": True}, name="people-activate"),
    path("people/<name>/deactivate", users.set_active, {"active": False}, name="people-deactivate"),
    path("people/<name>/password", users.reset_password, name="people-password"),
    path("people/<name>/unlock", users.unlock, name="people-unlock"),
    path("keys", users.all_keys, name="people-keys"),
    path("keys/<id>/revoke", credentials.revoke, name="people-revoke-key"),
    path("new/metrics-token", users.metrics_token, name="people-metrics-token"),
]

_api_routes: list[URLPattern | URLResolver] = [
    path("v1/", no_such_route, name="api-index"),
    path("v1/", api.urls),  # django-ninja names each after its function, as in `api:get_receipt`.
    re_path("", no_such_route, name="api-not-found"),
]

urlpatterns = [
    path("api/", include(_api_routes)),
    path("metrics", metrics.scrape, name="metrics"),
    *oauth.routes,
    *pages,
]

handler400 = "console.views.errors.bad_request"
handler404 = "console.views.errors.not_found"
handler500 = "console.views.errors.server_error"
