"""Offer a call as a policy test."""

from django import template

from tooling.config import snapshot_store
from tooling.models import Receipt
from tooling.operations import receipt_tests

register = template.Library()


@register.simple_tag
def policy_test_of(receipt: Receipt) -> receipt_tests.Draft | None:
    """Return the receipt's call as a test to copy, if it can be one."""
    return receipt_tests.draft(snapshot_store.get_fresh(), receipt)
