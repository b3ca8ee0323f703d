import pytest

from tooling.core import cel_cost, rules
from tooling.core.cel import Condition

NESTED = "args.a.exists(x, args.a.exists(y, x == y + 9999))"


def facts(**args):
    return rules.facts(args, session={}, tool="shop_refund", upstream="shop", effect="write", agent="bot", project="")


@pytest.mark.parametrize(
    ("source", "a"),
    [
        (NESTED, list(range(5000))),
        (f"{NESTED} || true", list(range(5000))),
        ("size(args.a.filter(x, true)) > 0", list(range(40_000))),
        ("size(args.a.map(x, true, x)) > 0", list(range(40_000))),
        ("args.a.all(x // a comment\n, args.a.all(y, x * 1.5 >= 0))", list(range(5000))),
        ("size(args.a) > 0", [[0] * 500] * 101),
        ("size(lists.range(args.a)) > 0", 10**12),
        ("size(args.a.split(',')) > 0", "," * 60_000),
        ("size(args.a.replace('', args.a)) > 0", "x" * 100_000),
        ("size(args.a.list.join(args.a.text)) > 0", {"list": ["x"] * 10_000, "text": "x" * 100_000}),
        ("size(args.a.distinct()) > 0", list(range(20_000))),
        ("sets.contains(args.a, args.a)", list(range(20_000))),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 100 else "",
)
def test_a_condition_past_the_cost_limit_fails(source, a, monkeypatch):
    monkeypatch.setattr(cel_cost, "CPU_SECONDS", 0.02)
    assert Condition(source).holds(facts(a=a)) is None
    with pytest.raises(cel_cost.TooCostly):
        Condition(source).evaluate(facts(a=a))


def test_a_long_list_is_judged_and_an_argument_that_is_not_named_costs_nothing():
    given = facts(a=[f"user{n}@example.com" for n in range(10_000)] + ["eve@other.example"], b=[0] * 100_000)
    assert Condition("args.a.exists(x, !x.endsWith('@example.com'))").holds(given) is True
    assert Condition("args.a.all(x, x.contains('.all(y, '))").holds(given) is False
    assert Condition("args.missing").evaluate(given) is None


@pytest.mark.parametrize(
    ("source", "a"),
    [
        ("size(args.a) > 0", list(range(1000))),
        ("args.a.all(x, args.a.all(y, args.a.all(z, x + y + z >= 0)))", list(range(30))),
        ("size(lists.range(args.a)) > 0", 10_000),
    ],
)
def test_a_condition_that_is_not_quick_says_so_and_then_has_its_answer(source, a):
    with pytest.raises(cel_cost.NotQuick), cel_cost.only_if_quick():
        Condition(source).holds(facts(a=a))
    assert Condition(source).holds(facts(a=a)) is True


@pytest.mark.parametrize(
    ("literal", "same"), [(r"string(br'a\')", "a\\"), ('r"""a"b"""', 'a"b'), ("r'''a'b'''", "a'b")]
)
@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_string_that_looks_like_a_loop_is_left_alone_after_a_raw_string(literal, same, quote):
    condition = Condition(f"args.a == {literal} && args.b == {quote}x.all(y, z{quote} && [1].all(n, n == 1)")
    assert condition.holds(facts(a=same, b="x.all(y, z")) is True
