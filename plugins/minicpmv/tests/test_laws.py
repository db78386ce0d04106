"""The kit's laws. The reference cannot run here, so parity is in test_authors.py."""

import pytest

from tilewise import testing
from tilewise.testing import Case


@pytest.mark.parametrize("law", [law for law in testing.LAWS if law is not testing.parity])
def test_the_plugin_obeys_the_law(subject, law):
    law(subject)


def test_a_wrong_image_changes_the_result(subject):
    testing.sensitivity(subject)


@pytest.mark.parametrize("limit", [1, 2, 9, 36])
def test_no_needle_costs_more_than_the_dummy(subjects, limit):
    lengths = [length for power in range(3, 6) for length in range(10**power, 10 ** (power + 1) + 1, 10**power)]
    sizes = [(short, long) for short in (1, 2, 3, 7, 20, 150) for long in lengths]
    cases = [Case(size, size[::-1], options={"max_slice_nums": limit}) for size in sizes]
    assert testing.bound(subjects("2.6"), *cases) == len(cases)
