"""The demo, from the checkout and from each way of installing Toolcrib."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.support.server import ROOT, free_port, until

pytestmark = pytest.mark.long


@contextmanager
def demo(program, folder):
    """Gives a client that has logged in with what the demo printed."""
    port, log, scratch = free_port(), folder / "demo.log", folder / "scratch"
    scratch.mkdir()
    env = os.environ | {"TMPDIR": str(scratch), "TOOLCRIB_HOME": str(folder / "real home")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with log.open("w") as output:
        process = subprocess.Popen(
            [program, "demo", "--port", str(port)], cwd=folder, env=env, stdout=output, stderr=output
        )
    try:
        until(lambda: "Password:" in log.read_text() or process.poll() is not None, 100)
        assert process.poll() is None, log.read_text()
        url, name, password = re.search(r"Console: +(\S+)\s+Login: +(\S+)\s+Password: (\S+)", log.read_text()).groups()
        with httpx2.Client(base_url=url, verify=False, timeout=60) as http:
            http.get("/login")
            form = {"username": name, "password": password, "csrfmiddlewaretoken": http.cookies["toolcrib_csrf"]}
            assert http.post("/login", data=form).status_code == 302
            yield http
    finally:
        process.terminate()
        process.wait(40)
    assert "Traceback" not in log.read_text()
    assert "WARNING" not in log.read_text()
    assert list(scratch.glob("toolcrib*")) == []
    assert not (folder / "real home").exists()


def test_the_demo_shows_each_of_its_scenarios(tmp_path):
    with demo(Path(sys.executable).with_name("toolcrib"), tmp_path) as http:
        assert http.get("/counts").json() == {"/me": 1, "/inbox": 7, "/reconcile": 1}
        assert "define_dynamic_tool" in http.get("/inbox").text
        first = http.get("/inbox").text
        assert "<mark>records@audit-desk.example</mark>" in first
        assert re.findall(r'"session-label"><span[^>]*>(\w+)', first) == ["untrusted", "private"]
        assert "4242 4242" not in first
        assert "/receipts/rcp_" in http.get("/receipts?tool=desk_send_email&state=succeeded").text
        refund = re.search(r"/receipts/rcp_\w+", http.get("/receipts?tool=desk_refund&state=held&agent=support").text)
        assert "exceeded by <strong>75</strong>" in http.get(refund[0]).text
        assert "execute_code" in http.get("/receipts?state=succeeded&agent=analyst").text
        assert 'name="keyword" value="purchase history"' in http.get("/searches").text
        assert "quarantined" in http.get("/tools/desk_add_note").text
        assert "desk_refund" in http.get("/me").text
        assert "1 operation is hidden" in http.get("/upstreams/supplier").text
        for tool, state in (("listParts", "succeeded"), ("getPart", "failed"), ("createOrder", "succeeded")):
            assert "/receipts/rcp_" in http.get(f"/receipts?tool=supplier_{tool}&state={state}").text
        cancellation = re.search(r"/receipts/rcp_\w+", http.get("/receipts?tool=supplier_cancelOrder&state=held").text)
        assert "/orders/501?reason=Ordered%20twice" in http.get(cancellation[0]).text
        for error in ("withheld", "sign_in_needed"):
            assert "/receipts/rcp_" in http.get(f"/receipts?person=admin&error={error}").text
        conversation = re.search(r"/sessions/ses_\w+", http.get("/receipts?tool=local_write").text)[0]
        timeline = http.get(f"{conversation}/timeline").text
        for part in ("refunded twice", "desk_get_order", "local_read", "denied_by_rule", "git push", ">held<"):
            assert part in timeline
        files = http.get("/config").text
        assert 'data-differs="rules.routine"' in files
        assert 'data-undone="rules.big-refunds"' in files
        assert "failing" in http.get("/checks/warehouse-vpn").text
        session = re.search(r"/sessions/ses_\w+", http.get("/receipts?error=check_failed").text)[0]
        assert "drift" in http.get(session).text.lower()


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
@pytest.mark.timeout(400)
def test_an_install_runs_the_demo_outside_the_checkout_with_pages_and_styles(tmp_path, source):
    if not (shutil.which("uv") and shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("installing needs uv, git and a clone")

    def uv(*words):
        subprocess.run(["uv", "--quiet", *map(str, words)], cwd=tmp_path, check=True)

    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"toolcrib @ git+{ROOT.as_uri()}"
    uv("venv", "--python", sys.executable, "env")
    uv("pip", "install", "--python", "env", package)
    with demo(tmp_path / "env/bin/toolcrib", tmp_path) as http:
        assets = set()
        for path in ("/", "/inbox", "/sessions"):
            assets |= set(re.findall(r'"(/static/[^"]+)"', http.get(path).raise_for_status().text))
        assert "/static/console.css" in assets
        assert {http.get(asset).status_code for asset in assets} == {200}
