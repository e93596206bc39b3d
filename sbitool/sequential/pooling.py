"""Likelihoods correct the flow, as far as held-out pairs favour them.

Near one observation the likelihood is often the simpler function, and the two err apart. The result
is their logarithmic pool (``posteriors.proposals.pooled``), whose weight is found by stacking.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._messages import listed, quietly, warn
from .._random import Stream, seeded
from .._rule import Choice, winner
from ..data import LEAST_ROWS, Dataset, Layout, row_hashes
from ..estimators import Factor
from ..likelihoods.base import Likelihood, Setting, registered_likelihoods, title_of
from ..posteriors import Posterior
from ..posteriors.adapted import adapted
from ..posteriors.mixture import Mixture
from ..posteriors.nearby import Nearby, is_near
from ..posteriors.product import Product, parts_of
from ..posteriors.proposals import Capped, after_rounds, pooled
from ..posteriors.vetoed import Vetoed
from ..regression.ridge import frame_of
from ..training.placement import Placement
from .stacking import Entrant, Judge

STAGE = "likelihood"
LEAST_PAIRS, MOST_PAIRS = 20, 600  # that judge
_DRAWS, _LEAST_EFFECTIVE = 2048, 10
_HOPELESS = 1.5  # nats behind the leader, after a first trial


@dataclass(frozen=True)
class Pooling:
    """What held-out pairs chose. Called, it pools a flow with the same, fitted to other pairs."""

    winners: tuple[tuple[type[Likelihood], Setting], ...]
    weight: float

    def __call__(self, flow: Posterior, pairs: Dataset, seed: int) -> Posterior:
        start, pairs = capped(flow), pairs[pairs.usable()]
        with (attempt := Choice(STAGE, "")).trial(), quietly(), seeded(seed, flow.device):
            return self.pooled(start, [_fitted(*one, start, pairs) for one in self.winners])
        warn(f"The flow answers alone, as its likelihood failed on these pairs: {attempt.reason}")
        return flow

    def pooled(self, flow: Posterior, factors: list[Factor]) -> Posterior:
        joint = Product(factors, [1 / len(factors)] * len(factors)) if factors[1:] else factors[0]
        product = pooled(flow.product, joint, self.weight)
        needs_flow = all(candidate.needs_flow for candidate, _ in self.winners)
        return flow.changed(product=product if needs_flow else adapted(product))


def steers_early(layout: Layout) -> bool:
    """Whether some likelihood can steer from fewer rows than a flow needs."""
    return any(one.is_cheap and one.suits(layout, LEAST_ROWS) for one in steering_candidates({}))


def steering_candidates(idle: Mapping[str, int]) -> list[type[Likelihood]]:
    """Those that steer, unless they were ``idle`` twice running."""
    return [
        one for one in registered_likelihoods() if one.steers and idle.get(title_of(one), 0) < 2
    ]


def idle_after(posterior: Posterior, idle: Mapping[str, int]) -> dict[str, int]:
    """For how many rounds each has not helped."""
    counts, kinds = dict(idle), {title_of(one): one for one in registered_likelihoods()}
    for one in (one for one in posterior.record.choices if one.stage == STAGE):
        kind = kinds[one.candidate]
        helps = (one.used and kind.is_cheap) or one.gain > kind.least_gain * posterior.prior.dim
        counts[one.candidate] = 0 if helps else counts.get(one.candidate, 0) + 1
    return counts


def winners_of(posterior: Posterior) -> list[str]:
    return [one.candidate for one in posterior.record.choices if one.stage == STAGE and one.used]


def pool_likelihoods(
    flow: Posterior,
    pairs: Dataset,
    seed: int,
    *,
    candidates: Sequence[type[Likelihood]] | None = None,
    wider: Sequence[Dataset] = (),
    coarse: Dataset | None = None,
    training: Mapping[str, object] | None = None,
    placement: Placement | None = None,
    steering: bool = False,
) -> tuple[Posterior, Pooling | None]:
    """The ``flow`` that learned from ``pairs``, pooled with the likelihoods that win, if any do.

    Its ``record.held_out`` judges them, and ``record.choices`` of the result says how they did. By
    default all that are registered compete. The other arguments are those of ``Setting``.
    """
    held_out, pairs = flow.record.held_out, pairs[pairs.usable()]
    if not (held_out and flow.observed and flow.estimator.prior_power):
        return flow, None
    choices: dict[type[Likelihood], Choice] = {}
    for candidate in registered_likelihoods() if candidates is None else candidates:
        with (choice := Choice(STAGE, title_of(candidate))).trial():
            if not candidate.suits(pairs.layout, len(pairs)):
                continue
        if candidate.is_cheap or len(held_out) >= LEAST_PAIRS:
            choices[candidate] = choice
    if not choices:
        return flow, None
    start, stream = capped(flow), Stream(seed)
    with quietly(), seeded(seed, flow.device):
        u = _draws(start, stream)
        known = flow.prior, flow.estimator, held_out, frame_of(u).to(flow.device)
        for choice in choices.values() if _crosses_a_seam(u, flow) else ():
            choice.reason = "The posterior crosses a circle's seam, which only the flow joins."
        wider = [one[one.usable()] for one in wider]
        setting = Setting(*known, wider, coarse, training or {}, placement, steering)
        contest = _Contest(start, pairs, setting)
        standing = {one: choice for one, choice in choices.items() if not choice.reason}
        decide = contest.by_rule if len(held_out) >= LEAST_PAIRS else contest.by_default
        result, pooling = decide(standing, stream) or (flow.changed(), None)
    result.record.choices = [*flow.record.choices, *choices.values()]
    return result, pooling


@dataclass(frozen=True)
class _Contest:
    """Each way to decide gives the pool, or ``None`` if the flow stays alone."""

    flow: Posterior
    pairs: Dataset
    setting: Setting

    def by_default(
        self, choices: Mapping[type[Likelihood], Choice], stream: Stream
    ) -> tuple[Posterior, Pooling] | None:
        """So few pairs cannot choose, and teach a flow next to nothing. The simplest answers."""
        for candidate, choice in choices.items():
            with choice.trial():
                factor, tuning = next(candidate.stages(self.pairs, self.setting))
                setting = replace(self.setting, tuning=tuning)
                pooling = Pooling(((candidate, setting),), max(candidate.stacking_weights))
                pool = pooling.pooled(self.flow, [_confined(candidate, setting, self.flow, factor)])
                choice.used, choice.reason = True, "too few held-out pairs to choose otherwise"
                return pool, pooling
        return None

    def by_rule(
        self, choices: Mapping[type[Likelihood], Choice], stream: Stream
    ) -> tuple[Posterior, Pooling] | None:
        """A winner that fails at the observation gives way to the next."""
        held_out = self.setting.held_out
        far = ~is_near(self.flow.estimator, held_out, self.setting.frame).cpu()
        judge = Judge(self.flow.product, held_out[far.argsort(stable=True)[:MOST_PAIRS]], stream)
        entrants: list[Entrant] = []
        for candidate, choice in choices.items():
            with choice.trial():
                leader = max(float(pool.scores.mean()) for pool in judge.pools(entrants))
                entrants.append(self._race(candidate, choice, judge, leader))
        while (best := judge.best(entrants)).members:
            gaps = []
            for one in best.members:
                with one.choice.trial():
                    gaps.append(self._prepare(one, best.weight, judge, stream))
            if any(one.choice.reason for one in best.members):
                entrants = [one for one in entrants if not one.choice.reason]
                continue
            for one in best.members:
                one.choice.used = True
                one.choice.reason = f"stacking weight {best.weight / len(best.members):.2g}"
            winners = tuple((one.candidate, one.setting) for one in best.members)
            pooling = Pooling(winners, best.weight)
            pool = pooling.pooled(self.flow, [one.factor for one in best.members])
            pool.record.doubts = pool.record.doubts | _doubts(pool, torch.stack(gaps).amax(0))
            return pool, pooling
        return None

    def _race(
        self, candidate: type[Likelihood], choice: Choice, judge: Judge, leader: float
    ) -> Entrant:
        """Its stages go on while each gains, and another such gain could bring it level."""
        unseen, entrant = _apart_from(self.setting.held_out, self.pairs), None
        for factor, tuning in candidate.stages(unseen, self.setting):
            setting = replace(self.setting, tuning=tuning)
            factor = _confined(candidate, setting, self.flow, factor)
            latest = Entrant(candidate, choice, setting, factor, judge.log_ratios(factor))
            scores = [judge.scores(one.log_ratios, 1.0) for one in (entrant or latest, latest)]
            before, now = (float(one.mean()) for one in scores)
            is_first, entrant = entrant is None, entrant if entrant and now < before else latest
            choice.gain = judge.gain(entrant)
            hope = choice.gain + _HOPELESS if is_first else max(2 * now - before, choice.gain)
            if hope <= leader or (winner(scores) == 0 and not is_first):
                break
        if entrant is None:
            raise ValueError("Its stages gave no fit.")
        return entrant

    def _prepare(self, entrant: Entrant, weight: float, judge: Judge, stream: Stream) -> Tensor:
        """Make a winner ready, or give it a reason to lose. Returns its disagreement in sds."""
        candidate, observed = entrant.candidate, self.flow.observations(None)
        if candidate.is_cheap:  # the held-out rows have had their say, and now teach too
            entrant.factor = _fitted(candidate, entrant.setting, self.flow, self.pairs)
        observed = self.flow.mended(observed)
        effective, gap = judge.compare(entrant.factor, weight, observed, _DRAWS, stream)
        if candidate.needs_flow and effective < _LEAST_EFFECTIVE:
            entrant.choice.reason = "At the observation it has no mass in common with the flow."
        return gap


@torch.no_grad()
def _draws(flow: Posterior, stream: Stream) -> Tensor:
    u, log_weights = (one[0].cpu() for one in flow.given().weighted_draws(_DRAWS, stream))
    picks = torch.multinomial(log_weights.clamp(min=-1e9).softmax(0), _DRAWS, True)
    return u[picks]


def _crosses_a_seam(u: Tensor, flow: Posterior) -> bool:
    """Whether both ends of a periodic parameter hold well over the prior's 2% of the draws."""
    ends = torch.stack([u < -2, u > 2]).float().mean(1).amin(0)
    return bool((ends[torch.tensor(flow.estimator.bijection.periodic)] > 0.05).any())


def capped(flow: Posterior) -> Posterior:
    """A single round has no proposals to undo, but takes the same form as the others."""
    if parts_of(flow, Capped):
        return flow
    blank = Mixture.blank(0, flow.prior.dim)
    return flow.changed(product=after_rounds(flow.product, flow.prior, blank))


def _fitted(
    candidate: type[Likelihood], setting: Setting, flow: Posterior, pairs: Dataset
) -> Factor:
    factor = candidate.fit(pairs, replace(setting, flow=flow.estimator))
    return _confined(candidate, setting, flow, factor)


def _confined(
    candidate: type[Likelihood], setting: Setting, flow: Posterior, factor: Factor
) -> Factor:
    product = parts_of(flow, Capped)[0]
    if candidate.has_false_hills:
        factor = Vetoed(factor, product.flow)
    if candidate.is_local:
        factor = Nearby(factor, setting.frame, product.flow, product.correction)
    return factor.to(flow.device)


def _doubts(flow: Posterior, gap: Tensor) -> dict[str, str]:
    if not (apart := [name for name, sds in zip(flow.names, gap, strict=True) if sds > 1]):
        return {}
    return {
        "disagreement": f"At the observation, the flow and the likelihood disagree on "
        f"{listed(apart)}, by up to {gap.max():.2g} sd. Raise the budget, and check that the model "
        "fits the data."
    }


def _apart_from(held_out: Dataset, data: Dataset) -> Dataset:
    hashes = (torch.from_numpy(row_hashes(one.theta)).long() for one in (data, held_out))
    return data[~torch.isin(*hashes)]
