"""What fuzzing has found. The targets' own checks run here too, without atheris, so that they keep working."""

import io
import json

import pytest

from tests.fuzz import targets
from tooling.core import verification
from tooling.core.errors import RequestError


def verified(file):
    return verification.verify_file(io.BufferedReader(io.BytesIO(file)))


@pytest.mark.parametrize("name", targets.TARGETS)
def test_a_targets_check_holds_for_its_seeds(name):
    check, seeds = targets.TARGETS[name]
    for seed in seeds:
        check(seed)


def test_the_seed_of_the_export_target_is_intact():
    assert verified(targets.EXPORT).faults == []


@pytest.mark.parametrize("field", ["session", "at"])
@pytest.mark.parametrize("value", ["\x1b[2J", "now\nKey:         forged", "\ud800", 1, ["a"]])
def test_a_well_signed_header_cannot_put_its_own_lines_in_the_verdict(field, value):
    key = targets.STRANGER.public_key().public_bytes_raw().hex()
    header = json.loads(targets.EXPORT.splitlines()[0]) | {"key": key, field: value}
    with pytest.raises(RequestError, match="not the header of an export"):
        verified(b"".join(verification.signed_lines([header], targets.STRANGER)))
