"""Likelihoods compete for a place in the pool, and held-out pairs choose."""

import math

import pytest
import torch
from torch.distributions import Normal

import sbitool
from sbitool._random import Stream
from sbitool._rule import Choice
from sbitool.estimators import Bound, LikelihoodEstimator, register
from sbitool.estimators.factor import FACTORS
from sbitool.likelihoods import (
    Autoregression,
    IndependentNoise,
    Likelihood,
    NeuralLikelihood,
    SyntheticLikelihood,
)
from sbitool.likelihoods.base import title_of
from sbitool.posteriors import adapted
from sbitool.posteriors.product import parts_of
from sbitool.posteriors.proposals import Capped
from sbitool.sequential.pooling import idle_after, pool_likelihoods, steering_candidates, winners_of
from tests import toy

PRIOR = {"mean": "uniform(-2, 2)", "root": "uniform(-1.5, 1.5)"}
X = [0.2, 1.3, 0.9, -0.1, 0.7]
GRID = torch.cartesian_prod(torch.linspace(-1.98, 1.98, 100), torch.linspace(-1.48, 1.48, 75))
CELL = 0.04 * 0.04
pytestmark = pytest.mark.filterwarnings("ignore:Training was cut short|The last round still moved")


def noise(theta):
    """The root's sign is lost, so the likelihood is simple and the posterior has two modes."""
    return Normal(theta[..., :1], 0.1 + theta[..., 1:] ** 2)


def simulator(theta):
    return noise(theta).sample((len(X),))[..., 0].T


class Exact(Likelihood):
    """A user's own, which reads x as if it were ``shift`` larger."""

    kind = "exact in a test"

    def __init__(self, prior, shift=0.0):
        super().__init__()
        self.prior, self.shift = prior, shift

    @classmethod
    def fit(cls, pairs, setting):
        return cls(setting.prior)

    def given(self, observed):
        x = observed.x[""].to(self.prior.device)[:, None] + self.shift
        return Bound(lambda u: noise(self.prior.space.constrain(u)).log_prob(x).sum(2))


def variant(**attributes):
    return type("Variant", (Exact,), {"kind": "variant", **attributes})


def staged(shifts, asked):
    def stages(cls, pairs, setting):
        for number, shift in enumerate(shifts):
            asked.append(shift)
            yield cls(setting.prior, shift), number

    return variant(stages=classmethod(stages))


@pytest.fixture(scope="module")
def flow():
    options = {"estimator": sbitool.posterior_nn(), "device": "cpu", "seed": 0}
    return sbitool.infer(simulator, PRIOR, budget=2000, observed=X, rounds=2, **options)


def pooled(flow, *candidates, **options):
    return pool_likelihoods(flow, flow.record.simulations, 0, candidates=candidates, **options)[0]


@pytest.fixture(scope="module")
def posterior(flow):
    return pooled(flow, SyntheticLikelihood, NeuralLikelihood)


def distance_from_exact(posterior, x):
    """The mean total variation distance, over observations ``x``."""
    exact = noise(GRID).log_prob(x[:, None]).sum(2).softmax(1)
    found = posterior.log_prob_batched(GRID[:, None].expand(-1, len(x), -1), x).T.softmax(1)
    return float((found - exact).abs().sum(1).mean() / 2)


def test_a_learned_likelihood_brings_the_flow_nearer_to_the_exact_posterior(flow, posterior):
    x = simulator(posterior.sample((16,), seed=0))
    assert winners_of(posterior) == ["neural likelihood"]
    assert distance_from_exact(posterior, x) < 0.9 * distance_from_exact(flow, x) < 0.2


def test_the_density_is_normalised_and_is_that_of_the_draws(posterior):
    masses = posterior.log_prob(GRID).exp() * CELL
    assert masses.sum() == pytest.approx(1, abs=0.03)
    draws = posterior.sample((4000,), seed=0)
    torch.testing.assert_close(draws.abs().mean(0), masses @ GRID.abs(), atol=0.03, rtol=0)


@pytest.mark.parametrize("good", [0.0, 1.0], ids=["borrows from the flow", "is covered"])
def test_a_pool_that_no_small_mixture_fits(flow, monkeypatch, good):
    monkeypatch.setattr(adapted, "GOOD_EFFICIENCY", good)
    monkeypatch.setattr(adapted, "_MOST_STAGES", 4)
    evidences = []
    for least in 0.0, 1.0:
        posterior = pooled(flow, Exact)
        assert parts_of(posterior, adapted.Adapted)
        monkeypatch.setattr(adapted, "LEAST_EFFICIENCY", least)
        bound = posterior.product.given(posterior.observed)
        (u,), (log_weights,) = bound.weighted_draws(8000, Stream(0))
        evidences.append(float(log_weights.logsumexp(0)))
        found = log_weights.softmax(0) @ posterior.prior.space.constrain(u).abs()
        exact = noise(GRID).log_prob(torch.tensor(X)).sum(1).softmax(0) @ GRID.abs()
        torch.testing.assert_close(found, exact, atol=0.02, rtol=0)
    assert evidences[0] != evidences[1] == pytest.approx(evidences[0], abs=0.05)


def test_it_is_saved_moved_and_conditioned(posterior, tmp_path, device):
    posterior.save(tmp_path / "p.safetensors")
    loaded = sbitool.load(tmp_path / "p.safetensors")
    assert loaded.sample((5,), seed=0).equal(posterior.sample((5,), seed=0))
    points = torch.tensor([[0.6, 0.7], [0.3, 0.7], [1.0, 0.7]])
    expected = posterior.log_prob(points)
    assert {t.device for t in toy.tensors_of(loaded.to(device))} == {device}
    for found in (loaded.log_prob(points), posterior.condition({1: 0.7}).log_prob(points[:, :1])):
        torch.testing.assert_close(
            (found - found[0]).cpu(), expected - expected[0], atol=1e-3, rtol=0
        )


def test_a_network_is_learned_on_a_device(device):
    options = {"budget": 300, "rounds": 1, "estimator": sbitool.posterior_nn(), "seed": 0}
    hasty = {"training": {"max_num_epochs": 1}}
    flow = sbitool.infer(
        toy.simulator, toy.box(), observed=[0.5, 0.5], device=device, **options, **hasty
    )
    posterior = pooled(flow, NeuralLikelihood, **hasty)
    assert parts_of(posterior, LikelihoodEstimator)
    assert {t.device for t in toy.tensors_of(posterior)} == {device}
    assert posterior.sample((500,)).mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_users_own_competes_in_infer_and_is_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(FACTORS, Exact.kind, Exact)  # so that it is gone after this test
    register(Exact)
    posterior = sbitool.infer(simulator, PRIOR, budget=130, observed=X, rounds=1, seed=0)
    posterior.save(tmp_path / "p.safetensors")
    loaded = sbitool.load(tmp_path / "p.safetensors")
    rows = loaded.choices.set_index("candidate")
    assert rows.used[Exact.kind] and rows.gain[Exact.kind] > rows.gain["synthetic likelihood"]
    assert distance_from_exact(loaded, torch.tensor([X])) < 0.01
    assert loaded.sample((5,), seed=0).equal(posterior.sample((5,), seed=0))


def test_an_estimator_that_the_user_chose_is_left_as_it_is(flow):
    assert parts_of(flow, Capped)[0].likelihood is None and not flow.record.choices


def test_a_wrong_likelihood_gets_no_weight(flow):
    posterior = pooled(flow, staged([1.0], []))
    (choice,) = posterior.record.choices
    assert choice.gain < 0 and not choice.used
    assert posterior.sample((5,), seed=0).equal(flow.sample((5,), seed=0))


@pytest.mark.parametrize("needs_flow", [True, False])
def test_one_that_is_far_off_at_the_observation_alone_loses_or_is_doubted(flow, needs_flow):
    def given(self, observed):
        if len(observed) > 1:
            return Exact.given(self, observed)
        return Bound(lambda u: -500 * (u - 1.5).square().sum(2))

    posterior = pooled(flow, variant(given=given, needs_flow=needs_flow))
    (choice,) = posterior.record.choices
    assert choice.gain > 0 and choice.used != needs_flow
    assert ("no mass in common" in choice.reason) == needs_flow
    assert ("disagreement" in posterior.record.doubts) != needs_flow
    assert "disagreement" not in pooled(flow, Exact).record.doubts


def broken(*_):
    raise ZeroDivisionError("no luck")


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"suits": classmethod(broken)}, "no luck"),
        ({"fit": classmethod(broken)}, "no luck"),
        ({"given": broken}, "no luck"),
        ({"given": lambda *_: Bound(lambda u: u.sum(2) * math.nan)}, "not finite"),
        ({"given": lambda self, x: Exact.given(self, x) if len(x) > 1 else broken()}, "no luck"),
    ],
)
def test_one_that_fails_loses_with_its_reason_and_the_next_wins(flow, attributes, reason):
    failed, sound = pooled(flow, variant(**attributes), Exact).record.choices
    assert reason in failed.reason and math.isnan(failed.gain) and not failed.used and sound.used


@pytest.mark.parametrize(
    ("shifts", "stages", "used"),
    [
        ([0.3, 0.1, 0.0], 3, True),
        ([0.0, 0.0, 0.0], 2, True),  # it has stopped gaining
        ([0.0, 1.0, 0.0], 2, True),  # and its best stage counts
        ([0.3, 0.29, 0.0], 2, False),  # at that pace it will not catch up
        ([30.0, 0.0], 1, False),
    ],
)
def test_a_dear_one_goes_on_only_while_it_gains(flow, shifts, stages, used):
    posterior = pooled(flow, staged(shifts, asked := []))
    assert len(asked) == stages and bool(winners_of(posterior)) == used
    assert [one.shift for one in parts_of(posterior, Exact)] == [0.0] * used


def test_the_winners_are_fitted_again_with_their_weight(flow):
    fits = []

    def fit(cls, pairs, setting):
        fits.append(len(pairs))
        return cls(setting.prior) if len(pairs) > 10 else broken()

    pairs, candidate = flow.record.simulations, variant(fit=classmethod(fit))
    posterior, again = pool_likelihoods(flow, pairs, 0, candidates=[candidate])
    weights = [
        parts_of(one, Capped)[0].stacking_weight for one in (posterior, again(flow, pairs, 1))
    ]
    assert fits == [len(pairs) - len(flow.record.held_out), len(pairs)]
    assert weights[0] == weights[1] > 0
    with pytest.warns(sbitool.SbiWarning, match="no luck"):
        assert again(flow, pairs[:10], 1) is flow


def test_a_likelihood_steers_until_it_was_idle_twice_running(flow):
    def after(idle, gain):
        choices = [Choice("likelihood", title_of(one), gain, used=gain > 0) for one in kinds]
        flow.record.choices = choices
        return idle_after(flow, idle)

    flow, kinds = flow.changed(), [SyntheticLikelihood, Autoregression, IndependentNoise]
    assert steering_candidates({}) == steering_candidates(lost := after({}, -1)) == kinds
    assert steering_candidates(after(after(lost, 1), -1)) == kinds
    assert steering_candidates(after(lost, 0.01)) == kinds[:2]  # too little for a network's cost
    assert not steering_candidates(after(lost, -1))


def test_a_synthetic_likelihood_that_is_vague_far_away_leaves_no_mass_there():
    prior, x = ["uniform(-100, 100)"] * 2, [0.5, -0.5]
    options = {"budget": 400, "observed": x, "seed": 0}
    posterior = sbitool.infer(lambda t: t + 0.1 * torch.randn_like(t), prior, **options)
    draws = posterior.sample((2000,), seed=0)
    assert draws.mean(0).tolist() == pytest.approx(x, abs=0.05)
    assert draws.std(0).tolist() == pytest.approx([0.1, 0.1], rel=0.25)


def test_the_flow_rules_out_a_false_hill_far_from_it(flow):
    def given(self, observed):
        true = Exact.given(self, observed).log_density
        top = true(self.prior.space.unconstrain(GRID)[0][None].float()).amax(1, keepdim=True)
        return Bound(lambda u: true(u).logaddexp(top - 20 * (u - far).square().sum(2)))

    far = torch.tensor([-3.0, 0.0])
    near = GRID[(GRID - torch.tensor([0.6, 0.7])).norm(dim=1).argmin()]
    points = torch.stack([near, flow.prior.space.constrain(far)])
    depths = []
    for vetoed in False, True:
        candidate = variant(given=given, has_false_hills=vetoed, stacking_weights=(1.0,))
        posterior = pooled(flow, candidate)
        assert winners_of(posterior) == ["variant"]
        u = flow.prior.space.unconstrain(points)[0][None].float()
        depths.append(-float(posterior.product.given(posterior.observed).log_density(u).diff()))
    assert depths[0] < 6 and depths[1] > 15
