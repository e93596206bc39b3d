from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as some

from sbitool._prior_text import ARGUMENTS, parse_prior


def test_arguments_by_place_or_by_name():
    assert parse_prior(" Normal (1e-3, sd=2, low=-1, )") == (
        "normal",
        {"mean": 0.001, "sd": 2, "low": -1},
    )
    assert parse_prior("categorical(.2, .3, .5)")[1] == {"p0": 0.2, "p1": 0.3, "p2": 0.5}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("unifrom(0, 1)", "Did you mean 'uniform'"),
        ("uniform 0 1", "such as"),
        ("uniform(0)", "high must be given"),
        ("uniform(0, 1, 2)", "too many"),
        ("uniform(0, low=1)", "repeated"),
        ("uniform(0, top=1)", "unknown"),
        ("uniform(1, 0)", "reversed"),
        ("uniform(1, 1)", "both"),
        ("uniform(0, nan)", "finite"),
        ("uniform(-1e308, 1e308)", "too large"),
        ("uniform(0, 2 * 3)", "plain number"),
        ("uniform(0, len('ab'))", "plain number"),
        ("loguniform(0, 1)", "positive"),
        ("normal(0, 0)", "positive"),
        ("normal(0, 1, low=2, high=1)", "reversed"),
        ("integer(0, 2.5)", "whole"),
        ("categorical(0.5, -0.5)", "probability"),
        ("categorical(0, 0)", "sum"),
    ],
)
def test_errors_name_the_cause(text, words):
    with pytest.raises(ValueError, match=words):
        parse_prior(text)


@given(some.floats(allow_nan=False, allow_infinity=False), some.floats(1e-300, 1e300))
def test_numbers_are_read_exactly(mean, sd):
    assert parse_prior(f"normal({mean!r}, {sd!r})") == ("normal", {"mean": mean, "sd": sd})


@given(some.sampled_from(list(ARGUMENTS)), some.text("0123456789.,=-e() lowhighnf", max_size=12))
def test_any_text_is_read_or_refused(family, inside):
    with suppress(ValueError):
        found, arguments = parse_prior(f"{family}({inside})")
        assert found == family and set(ARGUMENTS[family]) <= set(arguments)
