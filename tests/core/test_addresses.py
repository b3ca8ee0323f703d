import pytest

from tooling.core.addresses import link_local


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.0.0", "169.254.7.9", "169.254.255.255", "169.254.7.9."),
        *("2851997449", "0xa9fe0709", "0251.0376.07.011", "169.254.1801", "0xA9.0xFE.7.9"),
        *("fe80::1", "FEBF::1", "[fe80::1]", "fe80::1%eth0", "[fe80::1%25eth0]"),
        *("::ffff:169.254.7.9", "::ffff:a9fe:709", "::169.254.7.9", "64:ff9b::a9fe:709", "2002:a9fe:709::1"),
    ],
)
def test_every_spelling_of_a_link_local_address_is_known(address):
    assert link_local(address)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "169.253.255.255", "169.255.0.0", "::1", "::", "fec0::1", "::ffff:10.0.0.1"),
        *("2001:db8::a9fe:709", "example.com", "169.254.example.com", "", ":", "169.254.7.9\0", "\ud800"),
    ],
)
def test_other_addresses_and_names_are_not(address):
    assert not link_local(address)
