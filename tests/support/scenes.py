"""A morning's real traffic, with a little of everything that the console must show, awkward text included."""

import json
from types import SimpleNamespace

from tests.support.server import stdio_upstream, until

MARKUP = "<img src=x onerror=\"console.error('markup ran')\"><b>"
LONG = "W" * 10_000
TOOLS = '''
from tooling import tool

@tool(effect="read")
def look(text: str = "") -> str:
    """{description}"""
    return text

@tool(effect="write")
def pay(amount: int, note: str = "") -> str:
    """Pay an amount."""
    return f"Paid {{amount}}. {{note}}"
'''


def config(folder):
    (folder / "vpn.up").touch()
    (folder / "bank.py").write_text(TOOLS.format(description=f"{MARKUP} {LONG}"))
    _offer(folder, "As it was first.")
    return {
        "upstreams": {
            "desk": stdio_upstream("--extra", folder / "extra.json", trust_annotations=True, isolation="shared"),
            "bank": {"module": str(folder / "bank.py")},
        },
        "checks": {"vpn": {"file": str(folder / "vpn.up"), "interval": 3600}},
        "groups": {"bank": {"checks": ["vpn"], "keywords": ["payment"], "description": MARKUP}},
        "agents": {
            "support": {"groups": ["desk", "bank"], "description": MARKUP + LONG, "on_unknown": "continue"},
            "finder": {"groups": ["desk", "bank"], "disclosure": "progressive"},
            "intern": {"groups": ["desk"]},
        },
        "rules": {
            "writes": {"tools": ["desk_write*", "bank_pay"], "action": "allow"},
            "big": {"tools": ["bank_pay"], "when": "args.amount > 100", "action": "ask", "description": MARKUP},
        },
    }


def _offer(folder, description):
    tool = {"name": "changing", "description": description, "inputSchema": {"type": "object"}}
    (folder / "extra.json").write_text(json.dumps([tool]))


def flip(server, *, up):
    (server.folder / "vpn.up").touch() if up else (server.folder / "vpn.up").unlink()
    server.post("/checks/vpn/probe")


def play(server):
    """Leaves a held call, an unknown one, a quarantined tool, a pause, and a session that has drifted."""
    did = SimpleNamespace(session=server.session("support", label=MARKUP, user=MARKUP + "w" * 120))
    session = did.session
    did.read = session.call("bank_look", {"text": MARKUP + LONG}, key="first-look")
    for n in range(12):
        session.call("desk_add", {"a": n, "b": 1})
    did.failed = session.call("desk_fail")
    session.call("desk_add", {"a": MARKUP})
    session.call(MARKUP + LONG)
    did.edited, did.denied, did.held = (
        session.call("bank_pay", {"amount": amount, "note": MARKUP + LONG}, wait=0) for amount in (200, 300, 400)
    )
    edit = {"arguments": {"amount": 150, "note": MARKUP + LONG}, "note": MARKUP}
    server.post(f"/receipts/{did.edited['id']}/approve", edit, by="approver")
    session.outcome(did.edited)
    server.post(f"/receipts/{did.denied['id']}/deny", {"note": MARKUP + LONG[:1500]}, by="approver")
    did.child = session.child(label="a helper", groups=["bank"])
    flip(server, up=False)
    did.cut_off = server.session("support", label="while the VPN was down", user="ada")
    did.refused = session.call("bank_look")
    flip(server, up=True)
    did.finder = server.session("finder", user="ada")
    did.finder.post("messages", {"messages": [{"role": "user", "content": "A payment is late."}]})
    did.unknown = session.call("desk_write_then_crash", {"value": MARKUP + LONG})
    server.inside(f"pauses.pause('tool', 'desk_image', 'operator', {MARKUP + LONG!r})")
    _offer(server.folder, f"Changed. {MARKUP} {LONG}")
    until(
        lambda: (
            server.post("/upstreams/desk/sync")
            and server.session("support").reasons()["desk_changing"] == "quarantined"
        )
    )
    return did
