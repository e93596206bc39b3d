"""The factors that undo the proposals of rounds.

A flow trained by plain likelihood on pairs from a proposal learns ``p(x | theta) proposal(theta)``,
so the posterior is ``flow * prior / proposal`` (Papamakarios and Murray 2016).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from .._random import Stream
from ..data import Dataset
from ..estimators import Bound, Estimator, Factor, register
from ..estimators.reach import Objection
from ..priors import BasePrior
from .failures import chance_in
from .mixture import Mixture
from .prior_factors import PriorDensity
from .product import Product, parts_of, times, weighted, with_replaced
from .refusal import among

# Weights are largest in a flow's tails, where it is least right, so this share of them is cut.
_CUT = 0.005
# Draws reach a few nats beyond the largest of a few thousand; only a wild likelihood goes further.
_HEADROOM = 5.0
# A posterior lies outside the rounds if most of it is beyond all but this share of their pairs.
# Further out, the weights and the scaling both fail.
_EDGE = 0.05
# Unless it holds this share of all pairs, as a wide one does where the prior's own were kept.
_SERVED = 0.01
REVIEWED_DRAWS = 32


@register
class PriorOverProposal(Factor):
    """``prior / proposal``, for a ``Mixture`` on the prior's own space with this ``state``."""

    kind = "prior over proposal"

    def __init__(self, prior: BasePrior, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.prior, self.mixture = prior, Mixture.restore(state)

    def arguments(self) -> dict[str, object]:
        return {"prior": self.prior, "state": self.mixture.state_dict()}

    def log_density(self, u: Tensor) -> Tensor:
        return self.mixture.log_weight(u, self.prior.log_prob_unbounded(u))

    def given(self, observed: Dataset) -> Bound:
        return Bound(self.log_density)

    @property
    def is_local(self) -> bool:
        """A single round drew from the prior alone, and leaves an empty mixture."""
        return len(self.mixture.weights) > 0

    @property
    def share_of_prior(self) -> float:
        return max(1 - float(self.mixture.weights.sum()), 0.0)

    @cached_property
    def _edge(self) -> float:
        return float(
            self.mixture.log_prob(self.mixture.sample(2000, Stream(0))).cpu().quantile(_EDGE)
        )

    def review(self, u: Tensor) -> Iterator[Objection]:
        if not self.is_local:
            return
        u = u[:, : 4 * REVIEWED_DRAWS]
        outside = (self.mixture.log_prob(u) < self._edge).float().mean(1) > 0.5
        # On unbounded space the prior has an sd of about 1.
        served = self.share_of_prior * u.std(1).clamp(max=1).prod(1) > _SERVED
        yield Objection(
            (outside & ~served).cpu().numpy(),
            "its posterior lies outside the region that the rounds covered",
            "Rounds serve only observations near their own: run infer for this one, with reuse=, "
            "or without observed= for all.",
        )


@register
class OnlyFor(Factor):
    """Refuses all but these ``own`` fingerprints, for which the rounds cut the other parameters."""

    kind = "only for"

    def __init__(self, own: list[str]) -> None:
        super().__init__()
        self.own = own

    def objections(self, observed: Dataset) -> Iterator[Objection]:
        yield Objection(
            ~among(observed, self.own),
            "the rounds cut the parameters that are not of interest to what their own observation "
            "leaves them",
            "Run infer for this one, with reuse=.",
        )


@register
class Capped(Product):
    """A product whose weights on its leading flow have a ceiling, set from the flow's own draws.

    The ceiling cuts the largest share ``cut`` of them. With 0 it lies above them all, and only
    keeps the density down where the flow never draws.
    """

    kind = "capped product"

    def __init__(self, factors: Sequence[Factor], powers: Sequence[float], cut: float) -> None:
        super().__init__(factors, powers)
        self.cut = cut

    @property
    def flow(self) -> Estimator:
        return self.factors[0]

    @property
    def correction(self) -> PriorOverProposal:
        return self.factors[1]

    @property
    def likelihood(self) -> Factor | None:
        """What is pooled with the flow."""
        return self.factors[2] if self.factors[2:] else None

    @property
    def stacking_weight(self) -> float:
        return 1 - self.powers[0]

    def under_proposals(self) -> Product:
        """The posterior whose prior is the rounds' proposal, as their own pairs need it."""
        flow, correction, *rest = self.powers
        return Product(list(self.factors), [flow, correction - 1, *rest])

    def given(self, observed: Dataset) -> Bound:
        lead, log_weight = self.lead_and_weight(observed)

        @cache
        @torch.no_grad()
        def ceiling() -> Tensor:
            count = 4096 if len(observed) == 1 else 1024 if self.cut else 256
            values = log_weight(lead.weighted_draws(count, Stream(0))[0], None).nan_to_num(
                -math.inf
            )
            level = values.topk(max(int(self.cut * count), 1), 1).values[:, -1:]
            return level if self.cut else level + _HEADROOM

        def capped(u: Tensor, log_lead: Tensor | None) -> Tensor:
            return log_weight(u, log_lead).minimum(ceiling())

        return weighted(lead, capped, capped if self.cut else log_weight)


def after_rounds(product: Factor, prior: BasePrior, proposal: Mixture) -> Factor:
    """``product``, whose estimator saw pairs from ``proposal`` in place of ``prior``."""
    estimator = parts_of(product, Estimator)[0]
    correction = PriorOverProposal(prior, proposal.state_dict())
    if not estimator.prior_power:  # a likelihood does not depend on how theta was drawn
        return times(product, correction, 0)
    return with_replaced(product, estimator, Capped([estimator, correction], [1, 1], _CUT))


def pooled(product: Factor, likelihood: Factor, weight: float, cut: float = 0.0) -> Factor:
    """The logarithmic pool ``posterior ** (1 - weight) * (likelihood * prior) ** weight``.

    ``product`` is from ``after_rounds``. The likelihood mends the flow's tails, so by default no
    weights are ``cut``.
    """
    capped = parts_of(product, Capped)[0]
    flow, correction = capped.flow, capped.correction
    joint = [likelihood, PriorDensity(correction.prior), *chance_in(product)]
    powers = [1 - weight] * 2 + [weight] * len(joint)
    return with_replaced(product, capped, Capped([flow, correction, *joint], powers, cut))
