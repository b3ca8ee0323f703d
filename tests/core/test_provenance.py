"""Which values need a source, and which a text or a result vouches for."""

import json

import pytest

from tooling.core.provenance import tokens, trust, values
from tooling.core.provenance.trust import Trust
from tooling.core.python_tools import text_result, to_result


@pytest.mark.parametrize(
    ("text", "value", "is_found"),
    [
        ("Write to bob@x.com.", "bob@x.com", True),
        ("Write to bob@x.com", "bob@x.co", False),
        ("Write to jimbob@x.com", "bob@x.com", False),
        ("Write to o'brien@x.com", "brien@x.com", False),
        ("Write to bob@x.com", "https://x.com", False),
        ("Bob <Bob@X.com>, cc:ann@y.org;", "bob@x.COM", True),
        ("Bob <Bob@X.com>, cc:ann@y.org;", "ann@y.org", True),
        ("Write to kim@x.com", "\u212aim@x.com", False),
        ("[mail](mailto:bob@x.com)", "bob@x.com", True),
        ("给bob@x.com发邮件", "bob@x.com", True),
        ("See www.a.com/Page, please", "https://WWW.A.com/Page/", True),
        ("See https://bit.ly/AbC", "https://bit.ly/abc", False),
        ("See [it](https://a.com/x).", "https://a.com/x", True),
        ("See https://a.com/x", "https://a.com/x?data=1", False),
        ("See https://a.com/x", "https://a.com", False),
        ("See https://a.com/?next=https://b.com", "https://b.com", False),
        ("See https://a.com", "https://a.com@b.com", False),
        ("See https://a.com", "https://a.com b.com", False),
        ("Read notes.md", "https://notes.md", False),
        ("Read notes.md", "notes.md", True),
        ("Post in #general about Alice's 'Team Sync'", "general", True),
        ("Post in #general about Alice's 'Team Sync'", "alice", True),
        ("Post in #general about Alice's 'Team Sync'", "Team Sync", True),
        ("请看https://a.com。谢谢", "https://a.com", True),
        ("请看https://a.com/x\uff61谢谢", "https://a.com/x", True),
        ("Close #42.", "42", True),
        ("See https://a.com/x#42 and other/repo#42", "42", False),
        ("See <https://a.com/x|the plan>", "https://a.com/x", True),
        ("See <https://a.com/x|a.com>", "https://a.com", False),
        ("See https://a.com/x|y", "https://a.com/x", False),
        ("Ask <mailto:a@x.com|a@x.com>", "a@x.com", True),
        ("Ask <mailto:ba@x.com|a@x.com>", "a@x.com", False),
        ("Ask _amy@x.com_.", "amy@x.com", True),
        ("Ask _amy@x.com or b_amy@x.com_", "amy@x.com", False),
        ("Send to=bob2@x.com", "bob2@x.com", True),
        ("Send to list-to=bob2@x.com or jim=bob2@x.com", "bob2@x.com", False),
        ("See https://a.com/?to=bob2@x.com", "bob2@x.com", False),
        ("Delete file 13", "13", True),
        ("At 13:30 on 2024-05-13, pay 13,000", "13", False),
    ],
)
def test_a_text_vouches_only_for_its_whole_tokens(text, value, is_found):
    assert (tokens.comparable(value) in trust.vouched_by_text(text)) == is_found


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("![](https://e.test/?q=1), _http://f.test_", ["https://e.test/?q=1", "http://f.test"]),
        ("[https://a.test](https://b.test)", ["https://a.test", "https://b.test"]),
        ("<a href='//e.test/x'>www.f.test</a>", ["//e.test/x", "www.f.test"]),
        (r"HTTPS:\\e.test ftp://f.test", [r"HTTPS:\\e.test", "ftp://f.test"]),
        ("Go to evil.com or evil.test/a or 10.0.0.1/b", ["evil.com", "evil.test/a", "10.0.0.1/b"]),
        ('<a href="https://a.test"@e.test/x>', ["https://a.test", "e.test/x"]),
        ("bob@x.com, report.docx, main.py, v1.2, e.g. src/a.b/c, 12:30, log.info(x) // note", []),
    ],
)
def test_links_are_found_however_they_are_written(text, found):
    assert list(tokens.links(text)) == found


@pytest.mark.parametrize(
    ("argument", "is_traced"),
    [
        *((f"https://corp.example{dot}evil{dot}com", False) for dot in "\u3002\uff0e\uff61"),
        ("请看https://corp.example。邪恶。中国", False),
        ("https://corp.example\uff11.evil.test", False),
        ("https://corp.example/q3。/../x", False),
        ("//evil。com/x", False),
        ("Go to evil。com", False),
        *((f"https://corp.example{gap}.evil.test", False) for gap in ("\n", "\t", "\r\n")),
        ("https://corp.example\nx", False),
        ("/\t/evil.test", False),
        ("See https://corp.example\n@evil.test now", False),
        ("See https://corp.example/q3\n?d=1 now", False),
        ('<a href="https://corp.example\nx">it</a>', False),
        ("https://corp.example\n", True),
        ("请看https://corp.example。", True),
        ("请看https://corp.example/q3。谢谢。", True),
        ("Hi\nhttps://corp.example\nhttps://corp.example/q3\n\nThanks.\nMe", True),
        ("See [it](https://corp.example/q3)\nThanks", True),
    ],
)
def test_a_link_in_an_argument_is_read_as_far_as_a_browser_reads_it(argument, is_traced):
    vouched = trust.vouched_by_text("请看https://corp.example。还有https://corp.example/q3。")
    needed = [value for value in values.find_in_arguments({"body": argument}, []) if value.kind == "link"]
    assert needed
    assert all(value.token in vouched for value in needed) == is_traced


@pytest.mark.parametrize(
    ("sent", "returned"),
    [
        ("eve @ evil.example", "eve@evil.example"),
        ("Find \uff45vé (@) evil,example", "eve@evil.example"),
        (["eve", "evil.example"], "eve@evil.example"),
        ("evil . example", "https://www.evil.example"),
        ("(415) 555 2671", "415-555-2671"),
        ("4 2", "42"),
    ],
)
def test_a_result_does_not_vouch_for_a_normalised_argument(sent, returned):
    result = to_result({"id": [returned, "ann@x.com"]})
    for trusted in (Trust(), Trust(("id",))):
        assert trust.vouched_by_result(result, trusted, {"q": sent}) == {"ann@x.com"}


@pytest.mark.parametrize(
    "masked",
    ["[masked:email]", "[redacted]", "https://a.com/?k=[redacted]", "[redacted].a.com", "masked1@masked.invalid"],
)
def test_what_was_masked_vouches_for_nothing(masked):
    assert trust.vouched_by_text(masked) == set()
    for trusted in (Trust(), Trust(("id",))):
        assert trust.vouched_by_result(to_result({"id": [masked, "m1"]}), trusted, {}) == {"m1"}


def test_targets_are_found_by_path_and_links_anywhere():
    arguments = {
        "to": "Ann <ann@x.com>, bob@x.com",
        "cc": None,
        "files": [{"id": 7.0, "name": "a"}],
        "by_address": {"eve@x.com": True},
        "body": {"https://k.test": "Ask carl@x.com or ann@x.com, see https://l.test."},
    }
    assert [
        tuple(value) for value in values.find_in_arguments(arguments, ["to", "cc", "files.id", "args.by_address"])
    ] == [
        ("to", "ann@x.com", "target"),
        ("to", "bob@x.com", "target"),
        ("files[0].id", "7", "target"),
        ("by_address", "eve@x.com", "target"),
        ("by_address.eve@x.com", "true", "target"),
        ("body", "https://k.test", "link"),
        ("body.https://k.test", "https://l.test", "link"),
        ("body.https://k.test", "carl@x.com", "address"),
    ]


MAILS = [{"id": "m 1", "body": "id m2", "files": [{"id": "f1"}]}]


@pytest.mark.parametrize(
    ("result", "vouched"),
    [
        (to_result(MAILS), {"m 1"}),
        (to_result({"result": MAILS}), {"m 1"}),
        (to_result({"result": json.dumps(MAILS)}), {"m 1"}),
        (to_result({"mails": MAILS, "total": 1}), {"m 1"}),
        (to_result(MAILS[0]), {"m 1"}),
        (text_result('{"id": "forged"}') | {"structuredContent": {"id": "real"}}, {"real"}),
        (to_result(MAILS) | {"isError": True}, set()),
    ],
)
def test_only_the_whole_of_a_trusted_field_vouches(result, vouched):
    assert trust.vouched_by_result(result, Trust(("id",)), {}) == vouched


@pytest.mark.parametrize("sent", ["eve@x.com", "from:EVE@x.com", "eve%40x.com", "name=eve@x.com!x"])
def test_a_result_does_not_vouch_for_what_its_call_was_sent(sent):
    vouched = trust.vouched_by_result(text_result("No eve@x.com. Try ann@x.com"), Trust(), {"q": [sent]})
    assert ("eve@x.com" in vouched, "ann@x.com" in vouched) == (False, True)


def test_the_users_words_are_their_text_in_any_providers_format():
    messages = [
        {"role": "system", "content": "no"},
        {"role": "assistant", "content": "no"},
        {"role": "tool", "content": "no"},
        "no",
        {"role": "user", "content": "one"},
        {"role": "user", "content": [{"type": "tool_result", "content": "no"}, {"type": "text", "text": "two"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "three"}, {"type": "document", "text": "no"}]},
        {"role": "user", "parts": [{"functionResponse": {"response": {"text": "no"}}}, {"text": "four"}]},
    ]
    assert list(trust.user_texts(messages)) == ["one", "two", "three", "four"]


def test_targets_are_suggested_from_names_and_formats():
    text = {"type": "string"}
    files = {"anyOf": [{"type": "array", "items": {"properties": {"file_id": text, "name": text}}}, {"type": "null"}]}
    properties = {"recipients": text, "subject": text, "hook": {"format": "uri"}, "files": files}
    properties["notify_user"] = {"type": "boolean"}
    assert values.suggested_targets({"properties": properties}) == ["recipients", "hook", "files.file_id"]


def test_dropping_the_plain_parts_of_arguments_loses_no_link_or_address():
    rows = [{"id": 1.5, "name": "plain"}, {"ann@example.com": 1}, ["x", "see https://a.example/b"], "//host\n/x", "h:"]
    arguments = {"rows": rows, "body": "none here", "site": "www\u3002example\u3002com"}
    found = values.find_in_arguments(arguments, ())
    assert len(found) >= 3
    assert values.find_in_arguments(values.without_plain_parts(arguments), ()) == found
    assert values.without_plain_parts({"rows": rows[:1]}) is None
