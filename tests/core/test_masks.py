"""What is masked, what is left alone, and that JSON and output schemas stay valid."""

import base64
import json
import secrets

import pytest

from tooling.core.masks import Masker, configured, output_schema, secret_forms
from tooling.core.validation import Validator

ALL = frozenset(["secrets", "card", "iban", "us_ssn", "email", "phone"])
CARD = "4" + "1" * 15
RANDOM = "a1" + secrets.token_hex(17)
KEY_LINES = "-----{0} RSA PRIVATE KEY-----"
PRIVATE_KEY = "\n".join([KEY_LINES.format("BEGIN"), RANDOM, RANDOM, "Qw==", KEY_LINES.format("END")])


def masker(*configured_secrets):
    return Masker(secret_forms(configured_secrets), ALL)


FOUND = {
    "card": ("card", "pay {}.", CARD),
    "card after a year": ("card", "2024 {} 123", "4111 1111 1111 1111"),
    "card on its own line": ("card", "a\n{}\n", "3782-822463-10005"),
    "iban before a word": ("iban", "{} EUR", "DE89 3704 0044 0532 0130 00"),
    "iban": ("iban", "“{}”", "GB29NWBK60161331926819"),
    "ssn": ("us_ssn", "is {},", "123-45-6789"),
    "named ssn": ("us_ssn", "SSN: {}", "123456789"),
    "email": ("email", "<{}>", "josé.o'neil+x@mail.example.co.uk"),
    "quoted email": ("email", "to='{}'", "bob@example.com"),
    "phone": ("phone", "call {}.", "+44 20 7946 0958"),
    "american phone": ("phone", "or {}", "(415) 555-2671"),
    "named phone": ("phone", '"phone": "{}"', "020 7946 0958"),
    "token": ("secrets", "use\t{}", "ghp_" + RANDOM),
    "private key": ("secrets", "key:\n{}\nrest", PRIVATE_KEY),
    "password in an address": ("secrets", "postgres://app:{}@db.example.com/x", RANDOM),
    "assignment": ("secrets", "DB_PASSWORD={}\nA=b", RANDOM),
    "field": ("secrets", '{{"apiKey": "{}"}}', RANDOM),
    "header": ("secrets", "Authorization: Bearer {}", RANDOM),
}


@pytest.mark.parametrize("case", FOUND)
def test_a_value_is_masked_in_text_and_under_any_depth_of_json(case):
    kind, around, value = FOUND[case]
    given, expected = around.format(value), around.format(f"[masked:{kind}]")
    one = masker()
    for _ in range(3):
        assert one.text(given) == expected
        given, expected = json.dumps({"a": given}), json.dumps({"a": expected})
    assert one.counts == {kind: 1}


@pytest.mark.parametrize(
    "text",
    [
        "4111111111111112 0.4111111111111111 1700000000000 DE89370400440532013001 000-12-3456 666-12-3456",
        "2024-01-15T10:00:00+01:00 192.168.100.1000 1+23456789 +12.3456789 logo@2x.png git@github.com:a/b pkg@1.2.3",
        'token = read_token(path); password: ${PASSWORD}; "next_page_token": "a1b2c3d4e5"; "token": "The token"',
        "task-sk-a-long-name-of-ordinary-words-and-more \ud800",
    ],
)
def test_lookalikes_are_left_alone(text):
    assert masker().text(text) is text


def test_json_keeps_its_layout_and_stays_valid_where_a_number_is_masked():
    text = '{"a": %s,  "b": ["x: %s, y", %s], "c": 1.10, "d": "{\\"n\\": %s}"}'
    assert masker().text(text % ((CARD,) * 4)) == text % (
        '"[masked:card]"', "[masked:card]", '"[masked:card]"', '\\"[masked:card]\\"',
    )  # fmt: skip


def test_a_configured_secret_is_found_behind_escapes():
    secret = 'pä/ss"\\n' + RANDOM
    spelled_out = "".join(f"\\u{ord(character):04x}" for character in secret)
    for written in (json.dumps(secret), json.dumps(secret).replace("/", "\\/"), f'"{spelled_out}"'):
        assert json.loads(Masker(secret_forms([secret])).text(f'["\\u00e9", {written}, 1]')) == ["é", "[redacted]", 1]


def test_every_part_of_a_result_is_masked_but_its_images():
    picture = f"AAA/{CARD}/AAA"
    inline = f"data:image/png;base64,{'Ab+/' * 50}{CARD}/AAA"
    result = {
        "content": [
            {"type": "image", "data": picture, "mimeType": "image/png"},
            {"type": "text", "text": inline},
            {"type": "resource_link", "uri": f"crm://cards/{CARD}", "name": CARD},
            {"type": "resource", "resource": {"uri": "a:b", "blob": base64.b64encode(CARD.encode()).decode()}},
        ],
        "structuredContent": {"a@example.com": int(CARD), "b@example.com": {"type": CARD}},
    }
    one = masker()
    masked = one.message(result)
    assert masked["content"][:2] == result["content"][:2]
    assert CARD not in json.dumps([masked["content"][2:], masked["structuredContent"]])
    assert base64.b64decode(masked["content"][3]["resource"]["blob"]) == b"[masked:card]"
    assert len(masked["structuredContent"]) == 2
    assert one.counts == {"card": 1, "email": 2}


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        (int(CARD), {"type": "integer"}),
        (int(CARD), {"type": "integer", "minimum": 10**15}),
        (CARD, {"type": "string", "pattern": r"^\d{16}$"}),
        (CARD, {"type": "string", "minLength": 16, "maxLength": 16}),
        ("123-45-6789", {"type": "string", "maxLength": 11}),
        ("+14155552671", {"type": "string", "pattern": r"^\+[1-9]\d+$"}),
        ("bob@example.com", {"anyOf": [{"type": "string", "format": "email"}, {"type": "null"}]}),
        (f"https://example.com/{CARD}", {"type": "string", "format": "uri"}),
        (["a@example.com", "b@example.com"], {"uniqueItems": True, "minItems": 2, "items": {"format": "email"}}),
        ({"a@example.com": 1}, {"minProperties": 1, "propertyNames": {"format": "email"}}),
        ({"to": "a@example.com"}, {"properties": {"to": {"enum": ["a@example.com"]}}}),
    ],
)
def test_structured_content_stays_valid(value, schema):
    whole = {"type": "object", "properties": {"field": schema}, "required": ["field", "free"]}
    original = {"field": value, "free": CARD}
    fitted = output_schema.fit(original, masker().value(original), whole)
    assert Validator(whole, formats=True).accepts(fitted)
    assert fitted["free"] == "[masked:card]"
    assert not any(part in json.dumps(fitted) for part in (CARD, "6789", "2671", "@example.com"))


@pytest.mark.parametrize(
    ("name", "value", "credentials"),
    [
        ("TOKEN", "hunter-two", {"hunter-two"}),
        ("ANYTHING", RANDOM, {RANDOM}),
        ("DATABASE_URL", f"postgres://app:{RANDOM}@db/x", {RANDOM}),
        ("HEADER", f"Bearer {RANDOM}", {RANDOM}),
        ("SSH_KEY", "/home/ada/.ssh/id_ed25519", set()),
        ("DATA", "/srv/x9f8e7d6c5/files", set()),
        ("DB_USER", "jsmith1984", set()),
        ("WHO", "jsmith1984", set()),
        ("PROJECT_ID", RANDOM, set()),
        ("WHERE", "us-gov-west-1", set()),
        ("API", "https://api.example.com/v2/reports", set()),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_only_credentials_count_among_configured_values(name, value, credentials):
    assert configured.in_variable(name, value) == credentials
