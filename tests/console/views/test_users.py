"""Users, passwords, tokens and throttling, on one real server. Each test has users of its own."""

import re

import httpx2
import pytest
from axes.models import AccessAttempt
from django.utils import timezone

from tests.support import browser as chromium
from tests.support.home_setup import PASSWORD
from tests.support.server import Toolcrib, until
from tooling import models
from tooling.accounts import credentials

pytestmark = pytest.mark.long

NEW = "seven green kettles"
USERS = {name: ["viewer"] for name in ("changer", "guessed", "borrowed", "leaver", "holder", "comer", "forgetful")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("people"), {"agents": {"bot": {}}}, users=USERS) as server:
        yield server


def log_in(server, name, password=PASSWORD, address="192.0.2.1", **fields):
    """As if through a reverse proxy on the same host."""
    headers = {"Cookie": f"toolcrib_csrf={'x' * 32}", "X-CSRFToken": "x" * 32, "X-Forwarded-For": address}
    form = {"username": name, "password": password, **fields}
    return httpx2.post(f"{server.url}/login", data=form, headers=headers, timeout=60, verify=False)


def secret(response):
    assert "no-store" in response.headers["cache-control"]
    return re.search(r'id="secret">(.*?)<', response.text)[1]


def audit_events(server, name):
    def read():
        found = models.Event.objects.filter(notable=True, subject=f"users.{name}").exclude(actor="test")
        return list(found.order_by("id").values_list("kind", "actor"))

    return [tuple(row) for row in server.inside(read)]


def status(server, token):
    return server.api("GET", "/receipts", by=token).status_code


def test_an_admin_adds_a_user_who_logs_in_and_chooses_a_password(server, visit):
    page = visit(server, "/people")
    page.fill("[name=name]", "dana")
    page.check("[value=approver]")
    page.fill("[name=groups]", "legal, finance")
    page.click("text=Add, and show")
    password = page.inner_text("#secret")
    assert page.url.endswith("/people")
    page.click("text=Log out")
    chromium.log_in(page, "dana", password)
    for name, text in (("old_password", password), ("new_password", NEW), ("again", "a slip")):
        page.fill(f"[name={name}]", text)
    page.click("text=Change the password")
    page.wait_for_selector(".toast.error")
    page.fill("[name=again]", NEW)
    page.click("text=Change the password")
    page.wait_for_selector("text=Your password is changed")
    page.goto("/account")
    assert "approver, in the groups finance, legal" in page.inner_text(".head")
    assert audit_events(server, "dana") == [
        ("user.added", "admin"),
        ("user.logged_in", "dana"),
        ("user.password", "dana"),
    ]
    assert audit_events(server, "admin") == [("user.logged_out", "admin")]


@pytest.mark.parametrize(
    ("form", "status", "words"),
    [
        ({"name": "ADMIN"}, 409, "already exists"),
        ({"name": "\uff41dmin"}, 409, "already exists"),
        ({"name": "(command line)"}, 422, "name takes"),
        ({"role": "root"}, 422, "no role root"),
        ({"groups": "<b>"}, 422, "name takes"),
    ],
)
def test_a_bad_user_is_refused(server, form, status, words):
    refused = server.console().post("/new/user", data={"name": "new", "role": "viewer"} | form)
    assert refused.status_code == status
    assert words in refused.text


def test_a_new_password_is_validated_and_ends_other_logins(server):
    here, elsewhere = server.console("changer"), server.console("changer")

    def change(new, old=PASSWORD):
        return here.post("/account/password", data={"old_password": old, "new_password": new, "again": new})

    assert "current password is wrong" in change(NEW, "a guess").text
    for weak, why in (("tiny", "12 characters"), ("1qaz2wsx3edc", "too common"), ("changer-2031", "too similar")):
        assert why in change(weak).text
    assert change(NEW).status_code == 302
    assert here.get("/account").status_code == 200
    assert elsewhere.get("/account").status_code == 302
    kept = server.inside(lambda: list(AccessAttempt.objects.values()))
    assert NEW not in str(kept) + server.log


def test_five_wrong_passwords_lock_a_name_at_one_address_only(server):
    guesses = [log_in(server, "guessed", "wrong", f"2001:db8::{n}") for n in range(1, 6)]
    assert [guess.status_code for guess in guesses] == [200, 200, 200, 200, 429]
    locked = log_in(server, "guessed", address="2001:db8::9")
    assert locked.status_code == 429
    assert locked.headers["retry-after"] == "900"
    assert "15 minutes" in locked.text
    assert log_in(server, "guessed", address="192.0.2.7").status_code == 302
    assert log_in(server, "viewer", address="2001:db8::1").status_code == 302
    assert audit_events(server, "guessed") == [("user.locked_out", "(login form)"), ("user.logged_in", "guessed")]
    assert "locked out" in server.console().get("/people/guessed").text
    password = server.run("user", "password", "guessed").stdout.strip()
    assert log_in(server, "guessed", password, "2001:db8::1").status_code == 302


def test_guesses_from_a_borrowed_login_are_throttled_until_an_admin_or_time_lifts_the_lock(server):
    borrowed, form = server.console("borrowed"), {"old_password": "a guess", "new_password": NEW, "again": NEW}

    def attempts():
        return AccessAttempt.objects.filter(username="borrowed")

    assert borrowed.post("/account/password", data=form).status_code == 422
    assert not re.search("guess|kettles", server.inside(lambda: attempts().get().post_data))
    for lift in (
        lambda: server.console().post("/people/borrowed/unlock"),
        lambda: server.inside(lambda: attempts().update(attempt_time=credentials.expiry(-16 / 1440))),
    ):
        server.inside(lambda: attempts().update(failures_since_start=4))
        assert borrowed.post("/account/password", data=form).status_code == 429
        lift()
        assert borrowed.post("/account/password", data=form).status_code == 422


def test_a_login_leads_back_to_this_site_only(server):
    assert log_in(server, "comer", next="/rules?q=a").headers["location"] == "/rules?q=a"
    assert log_in(server, "comer", next="https://elsewhere.example/", address="junk").headers["location"] == "/"
    assert "single sign-on" not in server.http.get(f"{server.url}/login").text
    assert server.http.get(f"{server.url}/login/sso").status_code == 404


def test_a_change_of_role_and_a_deactivation_apply_at_once(server):
    admin, leaver = server.console(), server.console("leaver")
    assert leaver.get("/people").status_code == 403
    assert status(server, "leaver") == 200
    admin.post("/people/leaver/edit", data={"role": "admin"})
    assert leaver.get("/people").status_code == 200
    admin.post("/people/leaver/deactivate")
    assert leaver.get("/rules").status_code == 302
    assert status(server, "leaver") == 401
    assert log_in(server, "leaver").status_code == 200
    for refused in (admin.post("/people/admin/deactivate"), admin.post("/people/admin/edit", data={"role": "viewer"})):
        assert refused.status_code == 409
        assert "no admin" in refused.text
    admin.post("/people/leaver/edit", data={"role": "viewer"})
    admin.post("/people/leaver/activate")
    assert status(server, "leaver") == 200


def test_a_reset_replaces_the_password_and_ends_logins(server):
    old = server.console("forgetful")
    password = secret(server.console().post("/people/forgetful/password"))
    assert old.get("/account").status_code == 302
    assert log_in(server, "forgetful", password).status_code == 302


def test_a_token_is_shown_once_and_has_a_last_use_an_expiry_and_a_revocation(server):
    holder = server.console("holder")
    assert holder.post("/account/tokens", data={"days": "-1"}).status_code == 422
    token = secret(holder.post("/account/tokens", data={"label": "<i>script</i>", "days": "30"}))

    def rows():
        return models.Credential.objects.filter(digest=credentials.digest(token))

    assert status(server, token) == 200
    until(lambda: server.inside(lambda: rows().get().last_used_at), 60)
    assert server.inside(lambda: round((rows().get().expires_at - timezone.now()).total_seconds() / 86400)) == 30
    for listing in (holder.get("/account").text, server.console().get("/keys").text):
        assert "&lt;i&gt;script" in listing
        assert token not in listing
    assert token not in str(server.inside(lambda: (list(rows().values()), list(models.Event.objects.values()))))
    revoke = f"/keys/{server.inside(lambda: rows().get().id)}/revoke"
    assert server.console("approver").post(revoke).status_code == 403
    assert holder.post(revoke).status_code == 302
    assert status(server, token) == 401


def test_a_token_stops_at_its_expiry(server):
    token = server.inside(
        lambda: credentials.issue("user", "viewer", "test", expires_at=credentials.expiry(1.5 / 86400))
    )
    until(lambda: status(server, token) == 401)
    assert f"…{token[-4:]}" not in server.console().get("/keys").text
    assert f"…{token[-4:]}" in server.console().get("/keys?ended=1").text


def test_a_token_for_metrics_opens_nothing_else(server):
    token = secret(server.console().post("/new/metrics-token", data={"label": "Prometheus"}))
    assert server.http.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert status(server, token) == 403


def test_the_commands_print_the_credential_and_nothing_else(server):
    key = server.run("agent", "key", "bot", "--label", "laptop", "--days", "7").stdout
    assert re.fullmatch(r"tck_\S+\n", key)
    assert server.post("/sessions", {}, by=key.strip())["id"]
    assert server.inside(lambda: models.Credential.objects.get(label="laptop").expires_at)
    assert re.fullmatch(r"\S+\n", server.run("user", "add", "cli", "--role", "viewer").stdout)
    assert status(server, server.run("user", "token", "cli").stdout.strip()) == 200
    missing = server.run("user", "token", "nobody", check=False)
    assert missing.returncode == 1
    assert missing.stdout == ""
    assert "no user nobody" in missing.stderr
