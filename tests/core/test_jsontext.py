import contextvars
import json
import random

import pytest

from tooling.core import jsontext


def random_value(rng, depth):
    number = rng.choice([10**30, 0.1, float("nan")])
    kind = rng.choice(["list", "object"] if depth else ["text", "number", "null"])
    count = rng.choice([0, 1, 3, 129] if depth > 1 else [0, 2, 127, 200])
    if kind == "list":
        return [random_value(rng, rng.randrange(depth)) for _ in range(count)]
    if kind == "object":
        return {f'{rng.random()}"é': random_value(rng, rng.randrange(depth)) for _ in range(count)}
    return {"text": "\ud800é\n" * rng.randrange(9), "number": number, "null": None}[kind]


@pytest.mark.parametrize("function", [jsontext.encode, jsontext.canonical])
def test_a_value_encoded_in_parts_is_the_same_text(function, monkeypatch):
    monkeypatch.setattr(jsontext, "_LARGE_SIZE", 20)
    monkeypatch.setattr(jsontext, "LARGE_BYTES", 7)
    monkeypatch.setattr(jsontext, "_PARTS", 8)
    context = contextvars.Context()
    context.run(jsontext.in_parts.set, True)
    values = [{"z": random_value(random.Random(seed), 2), "a": [[1] * 50]} for seed in range(40)]
    assert all(map(jsontext.is_large, values))
    assert [context.run(function, value) for value in values] == list(map(function, values))


def test_large_text_parses_as_small_text_does():
    value = [{"n": 10**30, "inner": {}}] * 10_000
    text = json.dumps(value)
    assert len(text) > jsontext.LARGE_BYTES
    assert jsontext.loads(text) == value
