"""Rank 1 has died in update 5, which the survivor has finished."""

import pytest

from unhang.checkpoint.rescue.joining import SAMPLE, Dropped, Part, Record, parts_at


def records(values, sample=b"w", common=(), **changes):
    """`values` are a part's: early and final in update 4, and then in update 5."""
    places = [(4, False), (4, True), (5, False), (5, True)]
    found = {}
    for (number, is_final), value in zip(places, values, strict=False):
        parts = {"notes": Part(value.encode()), SAMPLE: Part(sample)}
        fields = {"steps": number, "backwards": 1, "common": frozenset(common), **changes}
        if value != "-":
            found[number, is_final] = Record(number, is_final, parts=parts, **fields)
    return found


@pytest.mark.parametrize(
    ("victim", "survivor", "expected", "common"),
    [
        ("abcd", "wxyz", "d", ()),  # It had finished too.
        ("aab", "xxyy", "b", ()),  # Its own, which changes before the backward pass.
        ("abb", "abbc", "c", ()),  # A count that is the same on all.
        ("aaa", "aaab", "b", ["notes"]),  # A learning rate's first change.
        ("--a", "--ab", "b", ["notes"]),
    ],
)
def test_what_the_victim_would_have_had(victim, survivor, expected, common):
    parts = parts_at(5, 1, records(victim, common=common), records(survivor))
    assert parts["notes"].data.decode() == expected


@pytest.mark.parametrize(
    ("victim", "survivor"),
    [
        ("abb", "axxy"),  # A running loss.
        ("aaa", "aaab"),  # One that is logged now and then, for the first time.
        ("abb", "aaaa"),  # Only the victim keeps it.
        ("--a", "--aa"),  # Nothing is known of it yet.
    ],
)
def test_what_the_survivor_cannot_show_is_not_guessed(victim, survivor):
    with pytest.raises(Dropped, match="its notes may change"):
        parts_at(5, 1, records(victim), records(survivor))


@pytest.mark.parametrize(
    ("victim", "reason"),
    [
        ({}, "gone with its node"),
        (records("aa"), "no record of that step"),
        (records("aaa", backwards=2), "last backward pass"),
        (records("aaaa", steps=9), "at another step"),
        (records("aaaa", sample=b"other"), "other weights"),
        (records("aab", late=frozenset({"notes"})), "may change"),
        (records("aaa", late=frozenset({"notes"}), history={"notes": 1}), "may change"),
    ],
)
def test_records_that_do_not_fit_drop_the_rescue(victim, reason):
    with pytest.raises(Dropped, match=reason):
        parts_at(5, 1, victim, records("aaaa"))
