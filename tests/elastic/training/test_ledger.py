"""The ledger's spans, beside plain sets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_elastic.training._data.ledger import Ledger, count, join, remove, take

places = st.sets(st.integers(0, 30))


def spans_of(numbers):
    return join(((each, each + 1),) for each in numbers)


def listed(spans):
    assert all(start < stop for start, stop in spans)
    return [each for start, stop in spans for each in range(start, stop)]


@given(places, st.integers(-2, 35))
def test_take_cuts_as_a_list_does(numbers, wanted):
    head, rest = take(spans_of(numbers), wanted)
    assert listed(head) + listed(rest) == sorted(numbers)
    assert count(head) == max(0, min(wanted, len(numbers)))


@given(places, places)
def test_only_what_is_there_can_be_removed(numbers, others):
    assert remove(spans_of(numbers), spans_of(numbers & others)) == spans_of(numbers - others)
    if others - numbers:
        with pytest.raises(ValueError, match="counted twice"):
            remove(spans_of(numbers), spans_of(others))


def test_two_ranks_cannot_commit_one_sample():
    with pytest.raises(ValueError, match="counted twice"):
        Ledger.open(10).commit([((0, 4),), ((3, 6),)])


def test_the_last_sample_opens_the_next_epoch():
    ledger = Ledger.open(10).commit([((6, 10),), ((0, 3),)])
    assert (ledger.epoch, ledger.offset, ledger.remaining) == (0, 7, ((3, 6),))
    assert ledger.commit([((3, 6),)]) == Ledger(10, 10, 1, ((0, 10),), 10)
