"""How x is read: the summaries race, and pairs that are left out of each fit judge them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._rule import winner
from .._threads import side_by_side
from ..data import Dataset
from ..priors import Bijection
from ..regression.ridge import Ridge, predicted
from . import surprise
from .compression import Compression, Gaps
from .entrants import Entrant, candidates, is_long, joined, scaled_entries
from .own import Function, OwnSummary, try_summaries
from .proxy import Fit, Proxy, targets_of
from .summary import SLOW, Focus, Pairs
from .values import Values

LEAST_ROWS = 50
_MOST_ENTRIES = 500  # the most that a ridge regression takes one by one
_PROBE_ROWS, _TRIAL_ROWS = 1000, 300  # enough to tell which summaries to compute for the rest
_FOLDS = 5
_EXPLAINED = 0.75  # an error, in the parameter's own spread


def choose(
    data: Dataset,
    space: Bijection,
    parts: Sequence[str],
    own: Mapping[str, Function],
    focus: Focus | None,
) -> tuple[Compression | None, list[Entrant]]:
    """The summaries of the long ``parts``, and the user's ``own``, unless entries do as well."""
    entrants = [Entrant(one) for one in candidates(data.layout, space.dim, parts, own)]
    for one in entrants:
        if len(data) < LEAST_ROWS + 5 * space.dim:
            one.choice.reason = "There are too few pairs to judge it."
        elif focus and focus.steering and one.summary.cost >= SLOW:
            one.choice.reason = "It lost an earlier round." * (one.summary.name in focus.lost)
    if all(one.failed for one in entrants):
        return None, entrants
    race = _Race(data, space, parts, focus)
    try_summaries(own, race.pairs.data[:2])
    race.run_cheap([one for one in entrants if not (one.summary.dear or one.failed)])
    race.run_dear([one for one in entrants if one.summary.dear and not one.failed])
    return race.finish(), entrants


class _Race:
    """The ``leaders`` so far. The short parts and the context are ``given`` to every contest."""

    def __init__(
        self, data: Dataset, space: Bijection, parts: Sequence[str], focus: Focus | None
    ) -> None:
        self.data, self.space, self.parts = data, space, parts
        self.gaps = Gaps(data.layout, focus.observed.cpu() if focus else None)
        rows = self.gaps(joined(data, focus.wider if focus else []))
        u = space.unconstrain(rows.theta)[0].float()
        self.pairs = Pairs(rows, u, len(data), bool(focus and focus.steering))
        self.observed = self.gaps(focus.observed.cpu()) if focus else None
        self.probe = min(len(data), _PROBE_ROWS // 2**self.pairs.steering)
        short = [
            (r, name) for r, name, one in data.layout.parts() if not (is_long(one) or one.fixed)
        ]
        self.given = scaled_entries(short, rows[: len(data)], self.observed)
        self.leaders: list[Entrant] = []
        self.targets = self.weights = self.pilot = torch.empty(0)
        self.misfit = False

    def run_cheap(self, entrants: list[Entrant]) -> None:
        """All start, and each that is not missed is given up, the dearest first."""
        for one in entrants:
            one.fit(self.pairs)
        self.leaders = [one for one in entrants if one.show(self.pairs, self.probe, self.observed)]
        features, _, owners = self._table(self.leaders, self.probe)
        self.targets = targets_of(self.pairs.u[: len(self.data)], self.space, features)
        self.weights = torch.ones(len(self.data)).double()
        if self.observed is not None:
            self.weights = surprise.nearness(self.targets)
        proxy, allowed = self._proxy(features), torch.ones(len(owners), dtype=torch.bool)
        best = proxy.fit(allowed)
        for number, one in reversed(list(enumerate(self.leaders))):
            fewer = allowed & (owners != number)
            without = proxy.fit(fewer) if (owners[best.columns] == number).any() else best
            one.choice.gain = float((best.scores - without.scores).mean())
            if not winner([without.scores, best.scores]):
                allowed, best = fewer, without
                self.leaders.remove(one)
        count = len(self.data)
        self.leaders = [one for one in self.leaders if one.show(self.pairs, count, self.observed)]

    def run_dear(self, entrants: list[Entrant]) -> None:
        """Each gets a short trial against the leaders, and goes on only if that is promising."""
        for one in entrants:
            one.fit(replace(self.pairs, trial=True))
        if all(one.failed for one in entrants):
            return
        features, observed, owners = self._table(self.leaders, len(self.data))
        proxy = self._proxy(features, observed)
        leading, columns = proxy.fit(), proxy.fit(owners >= 0).columns.unique()
        self.pilot = torch.zeros(features.shape[1] + 1, self.space.dim)
        u = self.pairs.u[: len(self.data)]
        self.pilot[[*columns.tolist(), -1]] = Ridge(features[:, columns]).weights(u)[0]
        rows = features if observed is None else torch.cat([features, observed[None]])
        guess, self.pilot = predicted(self.pilot, rows), self.pilot[int((owners < 0).sum()) :]
        for one in entrants:
            for trial, count in (True, min(self.probe, _TRIAL_ROWS)), (False, self.probe):
                if not trial:
                    one.fit(self.pairs)
                if not one.show(self.pairs, count, self.observed, guess):
                    break
                if not self._is_promising(one, leading, trial):
                    break
            else:
                if one.show(self.pairs, len(self.data), self.observed, guess):
                    self.leaders.append(one)

    def _is_promising(self, one: Entrant, leading: Fit, trial: bool) -> bool:
        """Whether it adds to the leaders' estimates, or is a likelihood that is nearly as good."""
        count, dim = len(one.features), self.space.dim
        estimates = leading.estimates[:count]
        proxy = self._proxy(torch.cat([one.features, estimates], 1))
        column = torch.arange(one.features.shape[1] + estimates.shape[1])
        theirs = column >= one.features.shape[1]
        before, after = proxy.fit(theirs, theirs).scores, proxy.fit(forced=theirs).scores
        one.choice.gain = float((after - before).mean())
        if one.summary.is_likelihood and winner([proxy.fit(column < 0).scores, before]):
            alone = proxy.fit(column < dim, column < dim).scores
            if trial and surprise.near_equal(alone, before, 3 * dim):
                # A trial shows less than the whole, which may yet beat general statistics.
                banked = any(isinstance(leader.summary, Values) for leader in self.leaders)
                if (banked and not self.pairs.steering) or self._misfits(one):
                    return True
            if not trial and surprise.near_equal(alone, before, dim) and self._misfits(one):
                self.misfit = True
                return True
        return bool(winner([before, after]))

    def _misfits(self, likelihood: Entrant) -> bool:
        """Whether the leaders' statistics of the observation belie this likelihood's estimates."""
        features, observed, _ = self._table([likelihood, *self.leaders], len(likelihood.features))
        estimates = self.given[0].shape[1] + torch.arange(self.space.dim)
        return observed is not None and surprise.breaks_the_model(
            self._proxy(features).robust.misses(observed, estimates)
        )

    def finish(self) -> Compression | None:
        """Select among the leaders' columns on all rows, and hold them against the entries."""
        if not self.leaders:
            return None
        features, observed, owners = self._table(self.leaders, len(self.data))
        forced = torch.zeros(len(owners), dtype=torch.bool)
        for number, one in enumerate(self.leaders):
            if one.summary.is_likelihood:
                forced[(owners == number).nonzero()[: self.space.dim, 0]] = True
        allowed = forced | (owners < 0) if self.misfit else None
        fit = self._proxy(features, observed).fit(allowed, forced)
        chosen = fit.columns[owners[fit.columns] >= 0].unique()
        if not len(chosen) or self._entries_do_as_well(fit):
            for one in self.leaders:
                one.choice.reason = "The entries themselves do as well."
            return None
        needed = torch.zeros_like(forced).index_fill(0, chosen, True)
        piloted = any(self.leaders[number].summary.dear for number in owners[chosen].tolist())
        if piloted:
            needed[(owners >= 0).nonzero()[: len(self.pilot) - 1, 0]] |= self.pilot[:-1].any(1)
        kept = torch.isin(owners, owners[needed])
        winners = [self.leaders[number] for number in owners[needed].unique().tolist()]
        compression = self._compression(winners, len(chosen), fit.errors)
        compression.chosen = kept.cumsum(0)[chosen] - 1
        if piloted:
            rows = kept[owners >= 0][: len(self.pilot) - 1]
            compression.pilot = self.pilot[torch.cat([rows, rows.new_ones(1)])]
        compression.remember(self.data, features[:, chosen])
        return compression

    def _compression(self, winners: list[Entrant], size: int, errors: Tensor) -> Compression:
        summaries = [one.summary for one in winners]
        for one in winners:
            one.choice.used = True
        parts = [part for part in self.parts if any(one.reads(part) for one in summaries)]
        # A network might find in the entries what regression cannot, or in their steps' context.
        spread = (self.targets - self.targets.median(0).values).abs().median(0).values
        known = float((errors.abs().median(0).values < _EXPLAINED * spread).float().mean())
        stepwise = any(field.ragged for field in self.data.layout.context.values())
        informed = any(one.dear or isinstance(one, OwnSummary) for one in summaries)
        replaced = [
            part
            for part, field in self.data.layout.x.items()
            if part in parts
            # To allow for that is cheap while a series is short, and pays in an image.
            if known >= (0.5 if field.is_series and field.entries > _MOST_ENTRIES else 1)
            if informed or not (field.ragged and stepwise)
        ]
        scalers = [one.scaler for one in winners]
        return Compression(summaries, scalers, self.gaps, size, parts, replaced)

    def _entries_do_as_well(self, fit: Fit) -> bool:
        """In a ridge regression on the long parts, if they are short enough, and what is given."""
        fields = self.data.layout.x
        parts = [("x", part) for part in self.parts if not fields[part].ragged]
        if not 0 < sum(fields[part].entries for _, part in parts) <= _MOST_ENTRIES:
            return False
        entries = scaled_entries(parts, self.pairs.data[: len(self.data)], None)[0]
        entries, rows = torch.cat([self.given[0], entries], 1), torch.arange(len(entries))
        # The proxy fits a slope for each pair of parameters, so many of them need all the rows.
        count = max(self.probe, 20 * self.space.dim**2)

        def estimated(held: Tensor) -> Tensor:
            rest = ~torch.isin(rows, held)
            return predicted(Ridge(entries[rest]).weights(self.targets[rest])[0], entries[held])

        estimates = side_by_side(estimated, rows[:count].split(-(-len(rows) // _FOLDS)))
        scores = self._proxy(torch.cat(estimates)).fit().scores
        return not winner([scores, fit.scores[:count]])

    def _proxy(self, features: Tensor, observed: Tensor | None = None) -> Proxy:
        count = len(features)
        return Proxy(features, self.targets[:count], self.weights[:count], observed)

    def _table(self, entrants: list[Entrant], count: int) -> tuple[Tensor, Tensor | None, Tensor]:
        """The columns of so many rows, the observation's, and whose each is: -1 if ``given``."""
        blocks = [self.given, *((one.features, one.observed) for one in entrants)]
        widths = torch.tensor([len(observed) for _, observed in blocks])
        return (
            torch.cat([features[:count] for features, _ in blocks], 1),
            None if self.observed is None else torch.cat([observed for _, observed in blocks]),
            torch.arange(-1, len(entrants)).repeat_interleave(widths),
        )
