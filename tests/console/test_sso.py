"""Single sign-on, against a mock OpenID provider on this host."""

import re
from contextlib import contextmanager
from datetime import timedelta

import httpx2
import pytest
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from oidc_provider_mock import run_server_in_thread

from tests.support.server import Toolcrib, free_port

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the mock's own
PORT = free_port()
ISSUER = f"http://localhost:{PORT}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {
        "TOOLCRIB_OIDC_ISSUER": ISSUER,
        "TOOLCRIB_OIDC_CLIENT_ID": "toolcrib",
        "TOOLCRIB_OIDC_CLIENT_SECRET": "the-clients-secret",
        "TOOLCRIB_OIDC_ROLES": "platform=admin,money=approver:finance,staff=viewer",
    }
    with Toolcrib(tmp_path_factory.mktemp("sso"), {}, env=env, users={"al": ["approver", "legal"]}) as server:
        yield server
        assert "the-clients-secret" not in server.log


@contextmanager
def running(**options):
    with pytest.MonkeyPatch.context() as patch, run_server_in_thread(PORT, require_nonce=True, **options):
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        # The mock's last release for Python 3.11 reads a request's fields where Authlib no longer has them.
        patch.setattr(FlaskOAuth2Request, "__getattr__", lambda it, name: getattr(it.payload, name), raising=False)
        yield


@pytest.fixture
def provider():
    with running():
        yield


def visitor(server):
    return httpx2.Client(base_url=server.url, timeout=60, verify=False)


def way_back(client, sub, claims, next="/account", action=""):
    """Go to the provider and sign in there. Gives the address that it sends the browser back to."""
    client.put(f"{ISSUER}/users/{sub}", json=claims)
    there = client.get("/login/sso", params={"next": next}).headers["location"]
    assert "code_challenge_method=S256" in there
    return client.post(there, data={"sub": sub, "action": action}).headers["location"]


def sign_in(server, sub, **claims):
    client = visitor(server)
    return client, client.get(way_back(client, sub, claims))


def person(server, name):
    return server.inside(f"models.Person.objects.filter(username={name!r}).values_list('role', 'groups').first()")


def refused(client, answer, words):
    return answer.status_code == 403 and words in answer.text and client.get("/account").status_code == 302


def test_the_role_and_groups_follow_the_claim_at_each_login(server, provider):
    _, answer = sign_in(server, "1", email="ann@example.com", groups=["staff", "money"])
    assert answer.headers["location"] == "/account" and person(server, "ann@example.com") == ["approver", ["finance"]]
    client, _ = sign_in(server, "1", email="renamed@example.com", groups=["platform"])
    assert person(server, "ann@example.com") == ["admin", []] and client.get("/people").status_code == 200
    for act in ("edit", "password"):
        assert server.console().post(f"/people/ann@example.com/{act}", data={"role": "viewer"}).status_code == 409


def test_no_role_means_no_entry_and_ends_what_an_earlier_role_gave(server, provider):
    assert refused(*sign_in(server, "2", preferred_username="bo", groups=["guests"]), "has no role")
    assert person(server, "bo") is None
    earlier, _ = sign_in(server, "2", preferred_username="bo", groups=["staff"])
    token = server.inside("keys.issue('user', 'bo', 'test')")
    assert refused(*sign_in(server, "2", preferred_username="bo"), "has no role")
    assert (earlier.get("/account").status_code, server.api("GET", "/receipts", by=token).status_code) == (302, 401)
    assert "no role" in server.console().get("/people/bo").text
    assert sign_in(server, "2", groups=["staff"])[1].status_code == 302
    server.console().post("/people/bo/deactivate")
    assert refused(*sign_in(server, "2", groups=["staff"]), "deactivated")


def test_a_name_never_takes_over_an_account_or_a_group(server, provider):
    sign_in(server, "3", email="cy@example.com", groups=["staff"])
    for claims in ({"preferred_username": "Viewer"}, {"preferred_username": "legal"}, {"email": "cy@example.com"}):
        assert refused(*sign_in(server, "4", groups=["platform"], **claims), "is taken")
    assert person(server, "viewer") == person(server, "cy@example.com") == ["viewer", []]
    sign_in(server, "5", email="boss@example.com", email_verified=False, preferred_username="eve", groups=["staff"])
    assert person(server, "eve") and not person(server, "boss@example.com")


def test_a_refusal_a_replay_and_another_browsers_answer_let_nobody_in(server, provider):
    client, other, claims = visitor(server), visitor(server), {"groups": ["staff"]}
    assert refused(client, client.get(way_back(client, "6", claims, action="deny")), "access_denied")
    back = way_back(client, "6", claims, next="https://elsewhere.example/")
    assert refused(other, other.get(back), "mismatching_state")
    assert client.get(back).headers["location"] == "/"
    assert client.get(back).status_code == 403
    assert refused(other, other.get(re.sub(r"code=\w+", "code=guess", way_back(other, "6", claims))), "refused")
    assert refused(other, other.get("/login/sso/done"), "refused")


def test_an_expired_token_is_refused(server):
    with running(access_token_max_age=timedelta(minutes=-10)):
        assert refused(*sign_in(server, "7", groups=["staff"]), "expired")


def test_a_provider_that_is_down_is_said_to_be(server):
    answer = visitor(server).get("/login/sso")
    assert answer.status_code == 503 and "identity provider gave no usable answer" in answer.text
    assert 'href="/login/sso?next=%2Finbox"' in visitor(server).get("/login?next=/inbox").text
