"""How many rows each round gets."""

from __future__ import annotations

from dataclasses import dataclass

from .._random import Stream
from ..posteriors.mixture import Mixture
from .proposals import Proposal

# The fewest rows from which a flow learns enough to steer, and a likelihood in closed form.
FLOW_ROWS, EARLY_ROWS = 135, 20
_ROUNDS = 5, 12  # the fewest that a budget is cut into, and the most
_LEAP = 6
_FAR, _SETTLED, _NOISE = 0.4, 0.15, 0.02  # nats; the last is training's own, for each parameter


@dataclass(frozen=True)
class Schedule:
    """``rounds`` of equal size or, without that, each as large as the last one's progress asks.

    The first round has at least ``least`` rows.
    """

    budget: int
    rounds: int | None = None
    least: int = FLOW_ROWS

    def size(self, number: int, left: int, asked: int | None = None) -> int:
        """The rows of round ``number``, counted from 0, for which the one before ``asked``."""
        if self.rounds:
            size = self.budget // self.rounds + (number < self.budget % self.rounds)
        else:
            size = asked or self._usual
        return left if left <= 1.5 * size else size

    @property
    def is_single(self) -> bool:
        return self.size(0, self.budget) == self.budget

    @property
    def _usual(self) -> int:
        # More rounds zoom further, but each needs enough rows to steer the next.
        count = min(max(round(self.budget**0.4 / 4), _ROUNDS[0]), _ROUNDS[1])
        return max(self.budget // count, self.least)

    def ask(self, proposal: Proposal, onward: Mixture, kept: int, stream: Stream) -> int | None:
        """Few rows while the posterior moves far, since they are soon left behind; then many.

        The move is the Kullback-Leibler divergence of the next proposal from this one. A proposal
        that is off by so many nats wastes about that share of its rows. A round is at least a
        quarter of the rows that are ``kept``, or it would not be worth another fit.
        """
        if self.rounds:
            return None
        u = onward.sample(2000, stream)
        ratios = onward.log_prob(u) - proposal.log_prob_unbounded(u)
        if (moved := ratios.clamp(max=20).mean() - _NOISE * u.shape[1]) > _FAR:
            return max(self._usual // 2, kept // 4)
        return max(self._usual, kept) * (1 if moved > _SETTLED else _LEAP)
