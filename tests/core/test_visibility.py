"""Properties of the one function that decides catalogs, over seeded random snapshots."""

import random
from dataclasses import replace

import pytest

from tooling.core import reasons, visibility
from tooling.core.catalog import Catalog
from tooling.core.config_schema import AgentSpec, GroupSpec, RuleSpec, ToolSpec, UpstreamSpec
from tooling.core.reasons import because
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Manifest, Pause, Tool, Verdict, upstream_check
from tooling.core.visibility import View

NOW = 1000.0
UPSTREAMS, GROUPS = ["a", "b", "c"], ["g", "h"]
SEEDS = range(300)


def random_snapshot(rng):
    def some(choices, chance=0.6):
        return [choice for choice in choices if rng.random() < chance]

    def rarely():
        return rng.random() < 0.07

    tools = {}
    for upstream in UPSTREAMS:
        for own in some("wxyz", 0.85):
            definition, binding = {"name": own, "description": "new" * rarely()}, {"route": rarely()}
            binding["kind"] = "hooks" if own == "z" and upstream == "c" else "mcp"
            if own == "y" and upstream == "b" and len(tools) == 4:
                binding["unsupported"] = "its body is XML."
            manifest = Manifest(definition, rng.choice(["read", "write"]), 60, binding, "bad" * rarely())
            name = f"{upstream}_{own}"
            key = f"{upstream}/{own}"
            tools[key] = Tool(key, name, name, upstream, manifest, rarely(), rejected_by="ann" * rarely())
    for scope in some(["global", "project:default", "project:other", "session:s", "session:other"], 0.3):
        key, expires = f"dynamic/{scope}/d", NOW - 1 if scope == "session:s" and rng.random() < 0.3 else None
        tools[key] = Tool(
            key, "d", "d", "dynamic", Manifest({"name": "d"}, "none", 10, {}), scope=scope, expires=expires
        )
    for name in ("search_capabilities", "call_tool", "await_call"):
        manifest = Manifest({"name": name, "description": ""}, "read", 60, {})
        tools[f"capabilities/{name}"] = Tool(f"capabilities/{name}", name, name, "capabilities", manifest)
    patterns = ["a_*", "*_x", "b_y", "c_[wz]"]
    rules = (
        RuleSpec(tools=[rng.choice(patterns)], action=action, when=rng.choice([None, "args.n > 1"]))
        for action in some(["allow", "ask", "deny"], 0.4)
    )
    agent = AgentSpec(
        groups=some([*UPSTREAMS, *GROUPS, "dynamic"]),
        disclosure=rng.choice(["full", "progressive"]),
        attended=not rarely(),
    )
    return ConfigSnapshot(
        upstreams={name: UpstreamSpec(command="x") for name in UPSTREAMS},
        settings={tool.full_name: ToolSpec(enabled=False) for tool in tools.values() if rarely()},
        groups={
            g: GroupSpec(
                tools=some(patterns), people=some(["sre"], 0.2), checks=some(["vpn"], 0.3), always=rng.random() < 0.3
            )
            for g in GROUPS
        },
        agents={"bot": agent},
        rules=tuple(Rule(f"r{n}", 1, spec) for n, spec in enumerate(rules)),
        tools=tools,
        verdicts={name: Verdict(rng.random() < 0.85) for name in ["vpn", *map(upstream_check, UPSTREAMS)]},
        pauses=tuple(Pause(*what, "op") for what in some([("writes", ""), ("upstream", "a"), ("tool", "b_x")], 0.07)),
        approvers={"ann": frozenset()},
    )


def activations(rng):
    chosen = rng.sample([*UPSTREAMS, *GROUPS], rng.randint(0, 2))
    return {
        group: rng.choice([because(code, group=group) for code in ("keyword", "searched", "activated")])
        for group in chosen
    }


def decided(seed):
    rng = random.Random(seed)
    snapshot = random_snapshot(rng)
    return rng, snapshot, visibility.decide(snapshot, View("bot", "s", activations(rng)), NOW)


def callable_keys(catalog, frozen_in, live):
    return {
        entry.key
        for entry in catalog.entries
        if visibility.check_catalog_entry(live, "bot", entry, frozen_in.tools[entry.key].manifest, NOW) is None
    }


def test_the_random_snapshots_reach_every_reason():
    seen = {entry.reason.code for seed in SEEDS for entry in decided(seed)[2].entries}
    assert seen == {*reasons.VISIBLE, *reasons.HIDDEN} - {"not_delegated", "paused"}


def test_a_pause_changes_no_catalog_and_refuses_only_calls():
    refused = 0
    for seed in SEEDS:
        snapshot = random_snapshot(random.Random(seed))
        resumed = replace(snapshot, pauses=())
        catalog = visibility.decide(snapshot, View("bot", "s"), NOW)
        assert catalog.id == visibility.decide(resumed, View("bot", "s"), NOW).id, seed
        refused += callable_keys(catalog, snapshot, snapshot) < callable_keys(catalog, snapshot, resumed)
    assert refused > 10


def test_with_no_pause_the_gate_lets_through_exactly_what_the_catalog_calls_usable():
    for seed in SEEDS:
        _, snapshot, catalog = decided(seed)
        usable = {entry.key for entry in catalog.entries if entry.usable}
        assert callable_keys(catalog, snapshot, replace(snapshot, pauses=())) == usable, seed
        assert len({entry.name for entry in catalog.listed}) == len(catalog.listed), seed
        assert all(catalog.by_name[entry.name] is entry for entry in catalog.entries if entry.usable), seed
        assert all(entry.reason.text and (entry.visible or entry.reason.remedy) for entry in catalog.entries), seed


def test_a_frozen_catalog_never_lets_through_what_the_live_snapshot_forbids():
    for seed in SEEDS:
        rng, snapshot, catalog = decided(seed)
        live = random_snapshot(rng)
        now_usable = {
            entry.key
            for entry in visibility.decide(live, View("bot", "s"), NOW).entries
            if entry.usable or entry.reason.code == "shadowed" or entry.key.startswith("capabilities/")
        }
        assert callable_keys(catalog, snapshot, live) <= now_usable, seed


def test_a_child_never_exceeds_its_parent_whatever_has_changed_since():
    narrowed = 0
    for seed in SEEDS:
        rng, snapshot, parent = decided(seed)
        for depth in range(3):
            delegated = rng.choice([None, tuple(rng.sample([*UPSTREAMS, *GROUPS], 3))])
            view = View("bot", f"child{depth}", activations(rng), parent, delegated)
            child = visibility.decide(rng.choice([snapshot, random_snapshot(rng)]), view, NOW)
            theirs, mine = ({(e.key, e.name, e.manifest) for e in c.entries if e.usable} for c in (parent, child))
            assert mine <= theirs, seed
            assert child.groups.keys() <= parent.groups.keys(), seed
            narrowed, parent = narrowed + (set() < mine < theirs), child
    assert narrowed > 100


def test_disclosure_only_appends_and_permits_nothing_new():
    for seed in SEEDS:
        rng, _, catalog = decided(seed)
        later = visibility.disclose(catalog, activations(rng))
        assert later.listed[: len(catalog.listed)] == catalog.listed, seed
        assert {e.key for e in later.entries if e.usable} == {e.key for e in catalog.entries if e.usable}, seed


def test_a_stored_catalog_comes_back_equal_and_an_unchanged_snapshot_gives_no_drift():
    for seed in SEEDS:
        snapshot = random_snapshot(random.Random(seed))
        catalog = visibility.decide(snapshot, View("bot", "s"), NOW)
        back = Catalog.unpack(catalog.pack())
        assert back.id == catalog.id, seed
        assert back.entries == catalog.entries, seed
        assert visibility.decide(snapshot, View("bot", "s", previous=back), NOW).id == catalog.id, seed


@pytest.mark.parametrize("view", [View("nobody"), View("bot", delegated=())])
def test_an_empty_grant_grants_nothing(view):
    for seed in range(20):
        assert not [e for e in visibility.decide(random_snapshot(random.Random(seed)), view, NOW).entries if e.usable]
