"""Do the simulations limit the posterior? These tests need no exact one to compare with.

Each measures, in nats a pair, what a calibrated posterior still loses. An error of s sds costs
s**2 / 2 of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from scipy import special
from torch import Tensor

from .._messages import quietly
from .._random import draw_seed
from ..data import LEAST_ROWS, Dataset, Origin
from ..likelihoods.entrywise import EntrywiseLikelihood
from ..posteriors.product import parts_of
from ..posteriors.proposals import Capped
from ..posteriors.record import Remakes
from .adapter import ENOUGH_PAIRS, Own, UnderRounds
from .blocks import Block, blocks, probits
from .checks import Check, Fault, Remark, graded, register_check
from .evidence import DRAWS_PER_PAIR, Evidence
from .pairs import Pairs

# The optimism is twice the loss. A fit to a quarter of the pairs loses three times as much more.
_OPTIMISM, _QUARTER, _POOLED = 0.4, 0.28, 0.12
_SHARE_OF_ONE = 0.1  # among many parameters only the worst matters, and each may lose this share
_WILDEST = 3.0  # nats, so that no single pair decides
_MOST_ENTRIES = 2**20  # that a likelihood reads
_MORE = "Train on more simulations, or in rounds with infer(observed=)."


@register_check
class Optimism(Check):
    """Whether the posterior gives the pairs that trained it more density than it gives others.

    That excess is twice what it loses to the exact posterior for want of simulations (Akaike 1974).
    It compares different pairs, and so is rough. Where it leaves doubt, a second posterior learns
    from a quarter of the simulations, and the two meet on the same pairs.
    """

    finding = "information"

    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        posterior, record = evidence.posterior, evidence.posterior.record
        data = record.pairs or record.simulations
        if type(posterior) is not Own or posterior.posterior.mcmc or not data or evidence.fixed:
            return
        trained = posterior.posterior.trained_on(data.theta).cpu() & (data.origin == Origin.PRIOR)
        rows = trained.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))]
        seen = data[rows[: min(len(evidence.pairs), evidence.most_pairs)]]
        if min(len(seen := seen[seen.usable()]), len(evidence.pairs)) < ENOUGH_PAIRS / 2:
            return
        excess, error = _optimism(evidence, seen)
        yield Remark(numbers={"optimism": excess})
        yield Fault(
            f"The posterior fits the pairs that trained it better than others, by {excess:.1f} "
            "nats a pair. So the simulations limit it, and it may be far from the exact one.",
            _MORE,
            graded(excess, _OPTIMISM * _leeway(evidence), math.inf),
            float(special.ndtr(-excess / error)),
            about=["limit"],
        )
        in_doubt = 1.5 * (excess + 2 * error) > _QUARTER * _leeway(evidence)
        can_train = evidence.may_train and _is_a_flow(evidence) and len(rows) >= 4 * LEAST_ROWS
        if in_doubt and can_train and record.recipe:
            yield from _learning_curve(evidence, record.recipe, data[rows[: len(rows) // 4]])


def _optimism(evidence: Evidence, seen: Dataset) -> tuple[float, float]:
    """With its standard error."""
    posterior = evidence.posterior
    pairs = Pairs(seen, evidence.names).drawn_from(posterior.record.held_out_proposal, posterior)
    block = Block.join(blocks(posterior, pairs, DRAWS_PER_PAIR // 2, heights=True))
    # A credible level's probit is the log-density in sds, and that sd is sqrt(d / 2).
    sd = math.sqrt(len(evidence.names) / 2)
    fresh, known = (probits(one.levels) * sd for one in (evidence.block, block))
    error = math.sqrt(fresh.var() / len(fresh) + known.var() / len(known))
    return float(fresh.mean() - known.mean()), error


def _learning_curve(
    evidence: Evidence, recipe: Remakes, quarter: Dataset
) -> Iterator[Fault | Remark]:
    limit = recipe.training.max_num_epochs  # it gets as many steps, so that only the pairs differ
    again = recipe.with_training(
        max_num_epochs=limit and 4 * limit, show_progress_bars=evidence.show
    )
    with quietly():
        smaller = again.fit(quarter, draw_seed()).to(evidence.posterior.device)
    gains = []
    for fit, rows in evidence.pairs.by_fold(evidence.posterior):
        rows = rows[~smaller.trained_on(rows.theta).cpu()]
        flows = (UnderRounds(one) for one in (fit.posterior, smaller))
        more, fewer = (flow.log_density(rows.theta[None], rows)[0].cpu() for flow in flows)
        gains.append(more - fewer)
    gain, verdict, p_value = _judged(torch.cat(gains), _QUARTER * _leeway(evidence))
    yield Remark(numbers={"gain_on_a_quarter": gain})
    summary = (
        f"The posterior beats one from a quarter of its simulations by {gain:.1f} nats a pair. So "
        "the simulations limit it, and it may be far from the exact one."
    )
    yield Fault(summary, _MORE, verdict, p_value, about=["limit"])


@register_check
class UnusedLikelihood(Check):
    """Whether the likelihood of one entry, whose maximum the flow reads, does better by itself.

    Each true theta competes with the posterior's draws, as when ``infer`` pools a likelihood.
    """

    finding = "information"

    @torch.no_grad()
    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        posterior, pairs, block = evidence.posterior, evidence.pairs, evidence.block
        if not _is_a_flow(evidence) or pairs.folds is not None or evidence.fixed or block.broken:
            return
        flow, prior = posterior.posterior.estimator, posterior.posterior.prior
        likelihood = EntrywiseLikelihood.within(flow, pairs.data.layout)
        if likelihood is None or block.heights is None or not prior.has_density:
            return
        count = max(ENOUGH_PAIRS, _MOST_ENTRIES // (DRAWS_PER_PAIR * pairs.data.entries))
        theta, heights = block.values[:, :count], block.heights[:, :count]
        u = flow.bijection.unconstrain(theta.transpose(0, 1))[0]
        joint = likelihood.to(u.device).given(pairs.data[:count]).log_density(u).T
        ratios = (joint + prior.log_prob(theta) - heights).nan_to_num(-1e9, -1e9, -1e9)
        gains = ratios.log_softmax(0)[0].cpu() + math.log(len(ratios))
        gain, verdict, p_value = _judged(gains, _POOLED * _leeway(evidence))
        yield Remark(numbers={"gain_of_the_likelihood": gain})
        summary = (
            "The data hold more than the posterior used: a likelihood of one entry beats it by "
            f"{gain:.1f} nats a pair."
        )
        advice = "Use infer(observed=, reuse=), which pools that likelihood with the flow."
        yield Fault(summary, advice, verdict, p_value, about=["waste"])


def _is_a_flow(evidence: Evidence) -> bool:
    """Whether a network alone answers for pairs from the prior, with a density that is cheap."""
    posterior = evidence.posterior
    if type(posterior) is not Own or posterior.slow or evidence.pairs.proposal is not None:
        return False
    return bool(posterior.posterior.estimator.prior_power) and not parts_of(
        posterior.product, Capped
    )


def _leeway(evidence: Evidence) -> float:
    return max(1, _SHARE_OF_ONE * len(evidence.names))


def _judged(gains: Tensor, limit: float) -> tuple[float, str, float]:
    """The mean, its verdict, and its chance if the true gain is a harmless third of ``limit``."""
    gains = gains.nan_to_num().clamp(-_WILDEST, _WILDEST)
    mean, error = float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)) + 1e-12
    return mean, graded(mean, limit, math.inf), float(special.ndtr((limit / 3 - mean) / error))
