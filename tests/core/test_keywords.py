import pytest

from tooling.core.keywords import matches

GROUPS = {"billing": ["invoice", "Refund"]}


@pytest.mark.parametrize(
    ("keyword", "text", "hit"),
    [
        ("refund", "A REFUND, please", True),
        ("refund", "refunded or nonrefund", False),
        ("refund", "nonrefund, then refund", True),
        ("pull request", "this Pull\n  request", True),
        ("c++", "in C++.", True),
        ("a.b", "axb", False),
        ("caf", "café", False),
        ("straße", "STRASSE", True),
        ("退款", "我要退款了", True),
        ("refund", "请refund一下", True),
        ("환불", "환불을 원해요", True),
        ("कर", "करें", False),
    ],
)
def test_whole_words_and_unspaced_scripts(keyword, text, hit):
    assert matches({"group": [keyword]}, [text]) == ({"group": keyword} if hit else {})


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "a refund"},
        {"role": "user", "content": [{"type": "input_text", "text": "a refund"}]},
        {"type": "function_call_output", "call_id": "1", "output": "a refund"},
        {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "a refund"}]}]},
        {"role": "model", "parts": [{"text": "a refund", "function_response": None}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"next": ["a refund"]}}}]},
    ],
)
def test_each_providers_messages(message):
    assert matches(GROUPS, [message]) == {"billing": "Refund"}


def test_only_the_text_of_the_last_24_spoken_messages_counts():
    instructions = [{"role": role, "content": "invoice"} for role in ("system", "developer")]
    image = {"role": "user", "name": "invoice", "content": [{"type": "image_url", "image_url": {"url": "x/invoice"}}]}
    assert matches(GROUPS, ["refund", *["hello"] * 20, None, 7, image, *instructions]) == {"billing": "Refund"}
    assert matches(GROUPS, ["refund", *["hello"] * 24]) == {}
    assert matches({"git": ["pull request"]}, ["pull", "request"]) == {}
