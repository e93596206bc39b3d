"""Constraints, periodic parameters and names, against exact answers."""

import json
import math
import pickle
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from torch import distributions as td

import sbitool
from sbitool import Prior
from sbitool._constraint_text import parse_constraint
from sbitool.priors import as_prior, build_prior
from sbitool.priors.constraints import holds
from tests import toy
from tests.priors import zoo

SQUARE = {"a": "uniform(0, 1)", "b": "uniform(0, 1)"}


@pytest.fixture(scope="module")
def ordered():
    return Prior({**SQUARE, "c": td.Cauchy(0.0, 1.0), "d": "normal(3, 2)"}, constraints=["a < b"])


def test_a_triangle_has_its_exact_density_and_moments(ordered):
    theta = ordered.sample((20_000,), seed=0)
    assert (theta[:, 0] < theta[:, 1]).all()
    assert theta[:, :2].mean(0).tolist() == pytest.approx([1 / 3, 2 / 3], abs=0.01)
    assert ordered.mean[:2].tolist() == pytest.approx([1 / 3, 2 / 3], abs=1e-3)
    assert ordered.stddev[:2].tolist() == pytest.approx([18**-0.5] * 2, abs=1e-3)
    assert ordered.mean[2].isnan() and (ordered.mean[3], ordered.stddev[3]) == (3, 2)
    rows = torch.tensor([[0.2, 0.7, 0, 3], [0.7, 0.2, 0, 3], [0.5, 0.5, 0, 3], [0.2, 1.1, 0, 3]])
    inside = math.log(2 / math.pi / (2 * math.sqrt(math.tau)))
    assert ordered.log_prob(rows).tolist() == pytest.approx([inside] + [-math.inf] * 3, abs=1e-3)
    assert ordered.support.check(rows).tolist() == [True, False, False, False]
    u, log_det = ordered.space.unconstrain(rows[:2])
    torch.testing.assert_close(ordered.log_prob_unbounded(u) + log_det, ordered.log_prob(rows[:2]))
    assert [ordered.sample(shape).shape for shape in [(), (0,)]] == [(4,), (0, 4)]


@pytest.mark.parametrize(
    ("priors", "constraints", "share"),
    [
        (SQUARE, "a^2 + b**2 ≤ 1", math.pi / 4),
        (SQUARE, ["0.25 < a < b", "-b / 2 > -0.375"], 1 / 8),
        (SQUARE, ["a + b > 1.95"], 0.05**2 / 2),
        ({"n": "integer(1, 3)", "k": "integer(1, 3)"}, ["k < n"], 1 / 3),
        ({"n": "integer(1, 3)", "k": "integer(1, 3)"}, ["k <= n"], 2 / 3),
        ({"lambda": "gamma(2, 1)", "log σ": "gamma(2, 1)"}, ["lambda<log σ"], 1 / 2),
        ({"w": zoo.NumpyGammas()}, ["w_0 > w_1"], 1 / 2),
        (["normal(0, 1)"], ["theta_0 ** 0.5 >= 0"], 1 / 2),
    ],
)
def test_the_density_is_divided_by_the_share_that_is_left(priors, constraints, share):
    prior = Prior(priors, constraints=constraints)
    theta = prior.sample((200,), seed=0)
    gain = prior.log_prob(theta) - Prior(priors).log_prob(theta)
    assert gain.tolist() == pytest.approx([-math.log(share)] * 200, abs=0.01)


def test_constraints_are_saved_moved_and_nested(ordered, device):
    built = build_prior(json.loads(json.dumps(ordered.describe())))
    built.load_state_dict(ordered.state_dict())
    theta = Prior(SQUARE | {"c": "normal(0, 1)", "d": "normal(0, 1)"}).sample((50,), seed=0)
    for twin in built, pickle.loads(pickle.dumps(ordered)), as_prior(ordered, device):
        torch.testing.assert_close(twin.log_prob(theta).cpu(), ordered.log_prob(theta))
        assert ordered.contains(twin.sample((50,), seed=1)).all()
    nested = Prior({"first": "normal(0, 1)", "rest": ordered}).sample((100,))
    assert (nested[:, 1] < nested[:, 2]).all()


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ("a <", "Cannot parse"),
        ("a + b", "Cannot parse"),
        ("a == b", "Cannot parse"),
        ("2 a < b", "Cannot parse"),
        ("a < 1e999", "Cannot parse"),
        ("a[0] < b", "Cannot parse"),
        ("(a < b) < 1", "Cannot parse"),
        ("-" * 1900 + "a < b", "Cannot parse"),
        ("a < b and b < 1", "as a list"),
        ("abs(a) < b", "calls abs"),
        ("__import__('os').getpid() < a", "calls __import__"),
        ("aa < b", "'aa'.*Did you mean 'a'"),
        ("1 < 2", "names no parameter"),
        ("a < " + "1 + " * 600 + "b", "at most 2,000"),
        ("a > b + 1", "almost none"),
        ("a + b > 1.995", "almost none"),
        ("a > 9**9**9**9", "almost none"),
        (lambda a, b: a < b, "expected text"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_errors_name_the_cause(constraint, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Prior(SQUARE, constraints=[constraint])


TERMS = some.recursive(
    some.sampled_from(["a", "b", "2", "0.5", "1e-1", ".25"]),
    lambda terms: some.one_of(
        some.tuples(terms, some.sampled_from(["+", " - ", "*", "/"]), terms).map("".join),
        terms.map("({})".format),
        terms.map("-({})**2".format),
    ),
    max_leaves=8,
)


@given(TERMS, some.sampled_from(["<", "<=", ">", ">="]), TERMS)
def test_arithmetic_means_what_it_does_in_python(left, sign, right):
    text, rows = f"a + {left} {sign} {right}", torch.randn(20, 2, dtype=torch.float64)
    with suppress(ZeroDivisionError):
        expected = [eval(text, {"a": a, "b": b}) for a, b in rows.tolist()]
        assert holds(parse_constraint(text, ["a", "b"]), rows).tolist() == expected


@given(some.text("ab_01e.j<>=+-*/^()[],'# \n\0", max_size=10))
def test_any_text_is_read_or_refused(text):
    try:
        constraint = parse_constraint(f"a < {text}", ["a", "b"])
    except ValueError as error:
        assert "constraint" in str(error)
    else:
        assert holds(constraint, torch.rand(3, 2)).shape == (3,)


def test_no_simulation_and_no_draw_breaks_a_constraint(tmp_path):
    prior, asked = Prior({"a": "uniform(-2, 2)", "b": "uniform(-2, 2)"}, constraints="a < b"), []

    def simulator(theta):
        asked.append(theta.clone())
        return toy.simulator(theta)

    options = {"budget": 900, "rounds": 3, "seed": 0, "show_progress_bars": False}
    sbitool.infer(simulator, prior, observed=[0.5, 0.5], **options).save(tmp_path / "saved")
    posterior = sbitool.load(tmp_path / "saved")
    draws = posterior.sample((4000,), seed=0)
    assert torch.cat([*asked, draws]).diff().min() > 0
    # b - a is half-normal, with a scale of 0.1 * sqrt(2).
    assert draws.diff().mean() == pytest.approx(0.2 / math.sqrt(math.pi), rel=0.2)
    assert posterior.log_prob([[0.51, 0.5]]) == -math.inf
    with pytest.raises(ValueError, match="outside the prior's support"):
        sbitool.SNPE(prior).append_simulations(*toy.pairs(50))


def test_names_reach_a_class_of_ones_own_and_its_report():
    prior = Prior(zoo.NumpyGammas(), names=["mass", "drag"])
    theta, x = sbitool.simulate(toy.simulator, prior, 200, seed=0)
    posterior = toy.trained(prior, theta[:150], x[:150]).build_posterior()
    text = json.dumps(sbitool.check(posterior, theta[150:], x[150:], seed=0).to_dict())
    assert posterior.names == ["mass", "drag"] and "drag" in text and "theta_" not in text
    for names, words in (["a"], "expected 2"), (["a", "a"], "repeated"), ([0, 1], "text"):
        with pytest.raises((ValueError, TypeError), match=words):
            Prior(SQUARE, names=names)


@given(some.floats(-180, 179.9), some.floats(0.1, 30))
def test_unwrapped_draws_have_their_moments_wherever_the_seam_is(mean, sd):
    prior = Prior({"angle": "periodic(-180, 180)", "other": "normal(0, 1000)"})
    noise = torch.special.ndtri((torch.arange(200, dtype=torch.float64) + 0.5) / 200)
    draws = torch.stack([(mean + sd * noise + 180) % 360 - 180, 1000 * noise], 1)
    unwrapped = prior.unwrap(draws)
    assert (unwrapped[:, 0].mean() - mean + 180) % 360 == pytest.approx(180)
    assert -180.001 < unwrapped[:, 0].mean() < 180.001
    assert unwrapped[:, 0].std() == pytest.approx(sd * noise.std())
    assert torch.equal(unwrapped[:, 1], draws[:, 1])


def test_a_seed_gives_the_draws_that_it_gave_in_the_first_release():
    """A store is resumed only if its prior repeats its draws."""
    prior = Prior(["uniform(0, 1)", zoo.SoftBox(), zoo.NumpyGammas()])
    assert prior.sample((3,), seed=7)[2].tolist() == pytest.approx(
        [0.129561, 0.6676728, 1.9888315, 0.9928089], abs=1e-6
    )
