"""The classification of addresses. It is arithmetic: nothing here opens a socket."""

from ipaddress import IPv4Address

import pytest

from tilewise.server.addresses import is_public

PRIVATE = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.1", "169.254.1.1", "172.16.0.1", "192.0.0.192", "192.168.1.1"]
PRIVATE += ["198.18.0.1", "203.0.113.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"]


def in_every_form(text):
    high, low = divmod(int(IPv4Address(text)), 1 << 16)
    return [text, f"::ffff:{text}", f"64:ff9b::{text}", f"2002:{high:x}:{low:x}::1"]


@pytest.mark.parametrize("text", PRIVATE)
def test_a_private_address_stays_private_inside_ipv6(text):
    assert not any(map(is_public, [*in_every_form(text), f"::{text}", f"::ffff:0:{text}", f"64:ff9b:1::{text}"]))


@pytest.mark.parametrize("text", ["::", "::1", "fe80::1", "fe80::1%1", "fd00::1", "fec0::1", "ff0e::1", "2001::1"])
def test_ipv6_outside_the_public_internet_is_not_public(text):
    assert not is_public(text)


@pytest.mark.parametrize("text", ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "localhost", "", "1.2.3.4 "])
def test_what_is_not_plainly_an_address_is_not_public(text):
    assert not is_public(text)


def test_ordinary_addresses_are_public():
    assert all(map(is_public, [*in_every_form("1.2.3.4"), "2a00::1"]))
