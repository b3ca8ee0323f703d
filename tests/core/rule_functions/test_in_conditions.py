"""The four functions as conditions see them."""

import logging

import pytest

from tooling.core import cel_lint
from tooling.core.cel import BadCondition, Condition
from tooling.core.config_schema import RuleSpec
from tooling.core.rules import Rule

# A use of each function, with text for which it is true, false, and cannot be told.
USES = {
    "shell(args.x).exists(c, c.program == 'git' && 'push' in c.args)": ("git push", "ls push", "$hunter2"),
    "within(args.x, '/srv')": ("/srv/a", "/srv2", "hunter2"),
    "sql(args.x).read_only": ("SELECT 1", "DROP TABLE a", "SELECT hunter2 ("),
    "'a' in sql(args.x).tables": ("SELECT * FROM a", "SELECT 1", "CALL hunter2()"),
    "host(args.x) == 'a.example'": ("https://a.example", "https://b.example", "https://hunter2@a.example:99999"),
}
SURROUNDINGS = [
    *("{}", "!!({})", "!(!({}))", "false || {}", "{} || false", "true && {}", "({}) ? true : false", "({}) == true"),
    *("[1, 2].exists(n, {})", "[1].all(n, {})", "[1].exists_one(n, {})", "size([1].filter(n, {})) == 1"),
    *("args.n * 1.5 == 3 && {}", "{} && args.n * 1.5 == 3", "(args.n * 1.5 == 3) == ({})", "args.n * 1.5 == 4 || {}"),
]


@pytest.mark.parametrize(("use", "texts"), USES.items())
def test_a_failure_is_never_taken_for_true_or_false(use, texts, caplog):
    caplog.set_level(logging.DEBUG)
    values = [*texts, 1, None, True, [texts[0]], {"a": texts[0]}]
    for surrounding in SURROUNDINGS:
        cel_lint.check(source := surrounding.format(use))
        answers = [Condition(source).holds({"args": {"x": value, "n": 2}}) for value in values]
        assert answers == [True, False, *[None] * 6], source
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(("use", "texts"), USES.items())
def test_a_failure_matches_a_deny_and_an_ask_but_not_an_allow(use, texts):
    for when in (use, f"!({use})"):
        rules = [Rule("a", 1, RuleSpec(action=action, when=when)) for action in ("deny", "ask", "allow")]
        assert [rule.matches({"args": {"x": texts[2]}}) for rule in rules] == [True, True, False]


def test_arguments_may_have_the_functions_names():
    source = "sql(args.sql).read_only && host(args.host) == 'a' && args.shell.all(shell, shell == 'b')"
    cel_lint.check(source)
    assert Condition(source).holds({"args": {"sql": "SELECT 1", "host": "http://a", "shell": ["b"]}}) is True


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("within(args.path)", "within takes a path and a folder"),
        ("within(args.path, '~/work')", "column 19: '~/work' is not an absolute path"),
        ("host(args.url, 'a')", "host takes one argument"),
        ("sql(args.q).readonly", "sql gives read_only and tables, but no readonly"),
        ("shell(args.c).exists(c, c.name == 'git')", "column 27: a command has program, args"),
        ("shell(args.c).exists(c, c.program == '/usr/bin/git')", "with no folder"),
        ("shell(args.c).exists(c, c.program in ['node', 'Rscript'])", "in lower case"),
    ],
)
def test_a_use_that_could_never_work_is_rejected(source, fault):
    with pytest.raises(BadCondition, match=fault):
        cel_lint.check(source)
