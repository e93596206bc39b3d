"""Rounds that aim at one observation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._messages import SbiWarning, quietly, warn
from .._options import Json
from .._random import Stream
from ..data import LEAST_ROWS, Dataset
from ..estimators import method_named
from ..estimators.encoder import ConstantEntryWarning
from ..posteriors import Posterior
from ..posteriors.direct import resample
from ..summaries import Focus
from .doubts import doubt_of_reach, doubt_of_settling
from .learning import Learning, Observed, losses_of, undo_proposals
from .loop import Round, Steering, Target, joined, own_rounds, pooled_proposal
from .pooling import idle_after, steering_candidates, winners_of
from .proposals import cover
from .schedule import EARLY_ROWS, FLOW_ROWS, Schedule

_DRAWS, _POOL_DRAWS = 3000, 800
_CONTEST_ROWS = 100  # fewer hold out too few to judge, so a likelihood steers without the flow
_WILD = 30.0  # times the distance from the observation within which a tenth of the rows lie


@dataclass(frozen=True)
class Observation(Target):
    """Each round draws from a mixture around the last posterior, at the ``observed`` data.

    A round's notes are the ``history`` of its training, the ``moments`` of its posterior, the
    likelihoods that were ``pooled`` with it, for how long each has been ``idle``, the summaries
    that ``lost``, and the size of the ``next`` round.
    """

    learning: Learning
    observed: Observed
    schedule: Schedule

    def size(self, history: list[Round], left: int) -> int:
        own = own_rounds(history)
        return self.schedule.size(len(own), left, own[-1].notes.get("next") if own else None)

    def steer(self, history: list[Round], seed: int) -> Steering:
        stream = Stream(seed)
        # Only the last round's doubts are the user's, as the others just steer. But an entry that
        # is constant over the prior is news, and one that is so near the data is not.
        news = (ConstantEntryWarning,) if len(own_rounds(history)) == 1 else ()
        with quietly(SbiWarning, but=news):
            flow, posterior, pairs = self._learn(history, stream.seed(), steering=True)
            u = _draws(posterior, bool(winners_of(posterior)), stream)
            mixture = cover(u, flow.estimator.bijection.left_to_prior(u), stream)
        tried = flow.estimator.choices
        notes = {
            "history": posterior.history[-1],
            "moments": (moments := _moments(u)),
            "lost": [one.candidate for one in tried if one.stage == "summary" and not one.used],
            "pooled": winners_of(posterior),
            "idle": idle_after(posterior, _notes_before(history).get("idle", {})),
            "next": self.schedule.ask(history[-1].proposal, mixture, len(pairs), stream),
        }
        narrowest, widest = (100 * pick(moments[1]) for pick in (min, max))
        line = f"The posterior is {narrowest:.3g}% to {widest:.3g}% as wide as the prior."
        return Steering(mixture, notes, posterior, line)

    def finish(self, history: list[Round], seed: int) -> Posterior:
        stream, steered = Stream(seed), [one for one in history if one.notes]
        with quietly(ConstantEntryWarning):
            flow, posterior, _ = self._learn(history, stream.seed(), steering=False)
            # Like is compared with like: a pool with a pool, and a flow with a flow.
            pooled = bool(steered and steered[-1].notes.get("pooled") and winners_of(posterior))
            u = _draws(posterior if pooled else flow, pooled, stream)
        own = own_rounds(history)
        spent = torch.tensor([len(one.pairs) for one in own]).cumsum(0).tolist()
        moments = [*(one.notes.get("moments") for one in own[:-1]), _moments(u)]
        record = posterior.record
        record.observed = posterior.observed
        record.rounds = [
            {"simulations": count, "mean": torch.tensor(both[0]), "sd": torch.tensor(both[1])}
            for count, both in zip(spent, moments, strict=True)
            if both
        ]
        latest = torch.tensor([both for both in moments if both][-2:])
        doubts = {
            "settling": doubt_of_settling(latest[0], latest[-1], posterior.names),
            "reach": doubt_of_reach(posterior, history[-1].pairs),
        }
        for about, doubt in doubts.items():
            if doubt:
                record.doubts = record.doubts | {about: doubt}
                warn(doubt)
        return posterior

    def _learn(
        self, history: list[Round], seed: int, steering: bool
    ) -> tuple[Posterior, Posterior, Dataset]:
        """The flow's posterior, the one that likelihoods have corrected, and the flow's pairs."""
        # Reused rounds aimed at another observation, so any of them may be the one to reach this.
        kept = relevant(history) if own_rounds(history) else [True] * len(history)
        rounds = [one for one, keep in zip(history, kept, strict=True) if keep]
        wider = [one.pairs for one, keep in zip(history, kept, strict=True) if not keep]
        pairs, observed = joined(rounds), self.observed.rows(history[-1].pairs.layout)
        recipe, candidates, before = self.learning.final, None, _notes_before(history)
        if steering:
            candidates = steering_candidates(before.get("idle", {}))
            # A resume finds its proposal, so it needs no checkpoint.
            recipe = self.learning.quick.with_training(checkpoint=None)
            if method_named(recipe.method).prior_power:
                pairs = pairs[~_wild(pairs, observed)]
            if self.schedule.least == EARLY_ROWS and candidates and len(pairs) < _CONTEST_ROWS:
                recipe = recipe.with_training(max_num_epochs=1)
        recipe = replace(recipe, focus=Focus(observed, wider, steering, before.get("lost", ())))
        recipe = recipe.then(partial(undo_proposals, pooled_proposal(rounds))).then(self.observed)
        flow = self.learning.fit(recipe, pairs, seed)
        posterior = self.learning.pooled(flow, pairs, seed, wider, candidates)
        if not steering:
            posterior = self.learning.refitted(posterior, pairs, seed)
        posterior.history = losses_of(history, flow)
        return flow, posterior, pairs


def _notes_before(history: list[Round]) -> Json:
    return history[-2].notes if history[1:] else {}


def relevant(history: list[Round]) -> list[bool]:
    """The rounds that put a tenth of their rows where the last one did, and the latest ones.

    The others would only stretch the scaling, and make the region that matters a speck.
    """
    latest, sizes = history[-1].proposal, [len(one.pairs) for one in history]
    unbounded = (latest.prior.space.unconstrain(one.pairs.theta)[0] for one in history)
    scores = list(map(latest.log_prob_unbounded, unbounded))
    edge = scores[-1].quantile(0.02)
    return [
        number >= len(history) - 2
        or sum(sizes[number + 1 :]) < FLOW_ROWS
        or bool((score >= edge).float().mean() >= 0.1)
        for number, score in enumerate(scores)
    ]


def _wild(data: Dataset, observed: Dataset) -> Tensor:
    """Rows that explode, which would own the scaling. To leave them out needs no correction.

    They are told by x alone, so theta given any other x is as it was.
    """
    wild = torch.zeros(len(data), dtype=torch.bool)
    levels = torch.tensor([0.1, 0.3], dtype=torch.float64)
    for name, rows in data.x.items():
        if not data.layout.x[name].ragged:
            gaps = (block.double() - observed.x[name].cpu() for block in rows.split(256))
            distance = torch.cat([gap.abs().flatten(1).nanmean(1) for gap in gaps])
            tenth, third = distance.where(data.usable(), math.nan).nanquantile(levels)
            wild |= distance > max(_WILD * tenth, third)
    wild &= data.usable()
    return wild & ((data.usable() & ~wild).sum() >= 5 * LEAST_ROWS)


@torch.no_grad()
def _draws(posterior: Posterior, pooled: bool, stream: Stream) -> Tensor:
    """``(n, d)`` draws of ``u``, on the host. A pool's cost more, so they may repeat."""
    if pooled:
        propose = partial(posterior.given().weighted_draws, stream=stream)
        u = resample(propose(_POOL_DRAWS), propose, _POOL_DRAWS, stream, False)[0]
    else:
        u = posterior.draw(posterior.given(), _DRAWS, stream)[0]
    return u[0].cpu().clamp(-8, 8)


def _moments(u: Tensor) -> list[list[float]]:
    """Centres and widths, from quantiles: a single network's tail can own its mean and its sd."""
    low, middle, high = u.quantile(torch.tensor([0.16, 0.5, 0.84]), 0)
    return [middle.tolist(), torch.where(high > low, (high - low) / 2, u.std(0)).tolist()]
