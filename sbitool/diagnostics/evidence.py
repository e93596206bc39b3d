"""What the checks look at. Each thing is computed once, when one of them first asks for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data import Dataset
from ..posteriors.examples import examples_in
from ..predictive.parts import Part, host_parts
from ..predictive.screen import as_reference, rows_to_read
from .adapter import ENOUGH_PAIRS, Adapter
from .blocks import LEVEL, Block, blocks, covered, on_host
from .findings import DRAWS, SLOWER, Figures, Picture
from .noiseless import is_noise_free
from .own_statistics import Statistic
from .pairs import Pairs, independent_rows

# More pairs would only find faults too small to matter.
_MOST_PAIRS, _MOST_SLOW_PAIRS, _MOST_NUMBERS = 4000, 300, 2**23
DRAWS_PER_PAIR, _MOST_READ = 64, 2000
_PINNED = 0.05  # of the prior's sd: the error of nine pairs in ten, where the data all but fix it
_ROOMY = 0.97  # of 90% intervals, which no chance makes hold the truth so often


@dataclass
class Evidence:
    """A posterior, pairs whose truth is known, and any observations. Arrays are NumPy's.

    Attributes:
        posterior: Wraps the one that is judged, which is its ``original``.
        observed: The observations, with their parts in ``x`` and ``context``, or ``None``.
        statistics: The user's.
        own_pairs: Whether the simulations behind the posterior may stand in for the pairs.
        may_train: Whether a check may train. A config's run trains only what it can resume.
        notes: For the reader of the report. A check may add to them.
        figures: For the page, by title. Each is made only if the page is saved.
    """

    posterior: Adapter
    given: Pairs | None
    observed: Dataset | None = None
    statistics: Mapping[str, Statistic] = field(default_factory=dict)
    own_pairs: bool = True
    show: bool = True
    may_train: bool = True
    notes: list[str] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """Of the parameters."""
        return self.posterior.names if self.given is None else self.given.names

    @property
    def most_pairs(self) -> int:
        most = _MOST_SLOW_PAIRS if self.posterior.slow else _MOST_PAIRS
        return min(most, max(_MOST_NUMBERS // (DRAWS_PER_PAIR * len(self.names)), ENOUGH_PAIRS))

    @property
    def most_read(self) -> int:
        """Of the rows whose summaries a rival computes."""
        return min(max(rows_to_read(self._rows), 2 * ENOUGH_PAIRS), _MOST_READ)

    @cached_property
    def pairs(self) -> Pairs:
        """Those that are ranked."""
        assert self.given is not None
        count, most = len(self.given), self.most_pairs
        self.notes[:0] = self.given.notes
        if count > most:
            self.notes.append(f"To bound the work, {most} of the {count} pairs were ranked.")
        if self.given.proposal is not None:
            self.notes.append("The pairs came from a proposal, so the verdict holds only near it.")
        return self.given.take(torch.randperm(count)[:most].sort().values)

    @cached_property
    def block(self) -> Block:
        """The pairs' truths, each among its draws."""
        found = blocks(self.posterior, self.pairs, DRAWS_PER_PAIR, self.show, heights=True)
        return Block.join(found)

    @property
    def theta(self) -> np.ndarray:
        """``(n, d)``: the pairs' true parameters."""
        return on_host(self.pairs.theta)

    @property
    def ranks(self) -> np.ndarray:
        """``(n, d)``: each truth's among its draws, which is uniform under a right posterior."""
        return on_host(self.block.ranks)

    @cached_property
    def prior_draws(self) -> Tensor:
        return self.pairs.theta if self.pairs.prior is None else self.pairs.prior.sample((DRAWS,))

    def parts_of(self, *sources: Dataset) -> list[Part]:
        return host_parts(*sources, sets=self.posterior.sets(sources[-1].layout))

    @cached_property
    def noise_free(self) -> bool:
        """Whether x is known to be a function of theta."""
        return is_noise_free(
            self.theta, np.hstack([p.entries for p in host_parts(self.pairs.data)])
        )

    @cached_property
    def fixed(self) -> dict[str, tuple[float, float]]:
        """The parameters that the data all but fix, so that no width is narrow enough.

        Each has its error in nine pairs of ten, and that error's share of the prior's sd.
        """
        if self.given is None or self.block.broken:
            return {}
        errors = np.quantile(np.abs(self.theta - self.block.moments[0].numpy()), LEVEL, axis=0)
        sds = np.ptp(np.quantile(on_host(self.prior_draws), [0.16, 0.84], axis=0), axis=0) / 2
        columns = zip(self.names, errors, sds, covered(self.block.ranks), strict=True)
        return {
            name: (float(error), float(error / sd))
            for name, error, sd, coverage in columns
            if error < _PINNED * sd and (coverage >= _ROOMY or self.noise_free)
        }

    @property
    def draws(self) -> np.ndarray | None:
        """``(n, d)`` at the observation, if there is just one and they are finite."""
        return self._drawn[0]

    @property
    def warnings(self) -> list[str]:
        """What the posterior said as it made the ``draws``."""
        return self._drawn[1]

    @cached_property
    def _drawn(self) -> tuple[np.ndarray | None, list[str]]:
        if self.observed is None or len(self.observed) > 1 or not self.posterior.draws_at_rows:
            return None, []
        draws, said = self.posterior.draw_at(self.observed, DRAWS // SLOWER**self.posterior.slow)
        return on_host(draws) if draws.isfinite().all() else None, said

    @cached_property
    def behind(self) -> Pairs:
        """The last usable simulations behind the posterior, or the pairs if they are more."""
        record, pairs = self.posterior.record, replace(self.pairs, data=self._rows, folds=None)
        if data := record.simulations or record.pairs:
            data = data[-2 * _MOST_READ :]
            data = data[data.usable()][-_MOST_READ:]
            if len(data := data[independent_rows(data.theta)]) > len(pairs):
                pairs = Pairs(data, self.names).drawn_from(record.held_out_proposal, self.posterior)
        return replace(pairs, data=pairs.data[-self.most_read :])

    @cached_property
    def simulations(self) -> Dataset | None:
        """Rows like the observed ones, to compare those with."""
        if self.given is None:
            return examples_in(self.posterior.record)
        if not self.own_pairs:
            return as_reference(self._rows)
        rows, rounds = self.behind.data, self.posterior.record.rounds
        if self.unsettled and rounds[1:]:
            # Wide early rounds hold something like any data. The last shows where the answer is.
            last = rounds[-1]["simulations"] - rounds[-2]["simulations"]
            rows = rows[-max(last, 2 * ENOUGH_PAIRS) :]
        return as_reference(rows)

    @property
    def unsettled(self) -> bool:
        """Whether the last round still moved the posterior. With no noise, each one narrows it."""
        return "settling" in self.posterior.record.doubts and not self.fixed

    @cached_property
    def _rows(self) -> Dataset:
        assert self.given is not None
        rows = self.posterior.single_rows(self.given.data)
        return rows[torch.randperm(len(rows))[:_MOST_READ]]
