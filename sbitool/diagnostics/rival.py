"""Wasted data: a cheap rival that does better shows that the data hold more than was used.

Under the exact posterior no function of x predicts the truth's rank, and no estimate of any
function of theta has a smaller mean squared error. The rival is ridge regression, on the entries
and on each candidate summary, the losers too, scored on rows that it was not fitted to. What it
finds is a lower bound on what was wasted. All of it is on the host, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from scipy import linalg
from torch import Tensor

from .._messages import listed
from .._rule import Choice
from ..data import Dataset
from ..predictive.parts import scaled, scaled_entries
from ..regression.polynomial import degrees, products
from ..regression.ridge import Ridge
from ..regression.scaling import Scaler
from ..summaries import Pairs, candidates
from .adapter import ENOUGH_PAIRS
from .blocks import Block, blocks, probits
from .checks import CHANCES, Check, Fault, Remark, graded, register_check
from .evidence import DRAWS_PER_PAIR, Evidence

# The rival's advantage at which "warn" and "fail" start. On exact posteriors it stays at 1.0
# overall. The hundred rows around an observation give it 1.2 by chance, and 1.4 with heavy tails.
_OVERALL, _LOCAL = (1.15, 1.75), (1.5, 3.0)
_NEIGHBOURS = ENOUGH_PAIRS
_MOST_ENTRIES, _MOST_BENT = 512, 64
_OUTER = 0.1  # the share of rows that no spread depends on: a rare mode may be missing among few
_ENTRIES, _BENT = "the entries", "the rescaled entries"
_ADVICE = (
    "These intervals are wider than the data allow, and may be off centre. Make sure that the "
    "network reads all of x. Then train on more simulations, in rounds at the observation, or on "
    "summaries that suit the data. For independent trials, use infer(trials=)."
)


def _tables(evidence: Evidence, pairs: Dataset, *observed: Dataset) -> dict[str, Tensor]:
    """What the rivals read, at unit scale, by the words for it. An ``observed`` row comes first.

    A dear summary is left out, since it would cost as much as the training.
    """
    parts, pairs = evidence.parts_of(*observed, pairs), pairs.cpu()
    tables = {_ENTRIES: scaled_entries(parts, _MOST_ENTRIES, bent=False)}
    if tables[_ENTRIES].shape[1] <= _MOST_BENT:
        tables[_BENT] = scaled_entries(parts, _MOST_BENT)
    long = [name for name, part in zip(pairs.x, parts, strict=False) if part.is_long]
    beside = [scaled(part.entries) for part in parts if not (part.is_long or part.field.fixed)]
    u = probits((pairs.theta.argsort(0).argsort(0) + 0.5) / len(pairs))
    known = Pairs(pairs, u.float(), len(pairs))
    for one in candidates(pairs.layout, u.shape[1], long, evidence.posterior.summaries):
        with Choice("rival", one.name).trial(), torch.no_grad():  # one that fails is left out
            if not one.dear:
                one.fit(known)
                rows = [one(row.cpu(), None) for row in observed]
                columns = torch.cat([*rows, one.left_out(known, slice(None), None)])
                tables[f"the summary {one.name!r}"] = torch.cat([scaled(columns), *beside], 1)
    return tables


@register_check
class Rival(Check):
    """Whether the rival predicts the posterior's errors, alone or with the others held fixed."""

    finding = "information"

    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        rows = torch.randperm(len(evidence.pairs))[: evidence.most_read]
        block, count, dim = evidence.block.take(rows), len(rows), len(evidence.names)
        if count < ENOUGH_PAIRS / 2 or block.broken:
            return
        ranks = [block.ranks] + [block.rank(block.given_others)] * (dim > 1)
        errors = probits(torch.cat(ranks, 1)).clamp(-3, 3)
        (means, sds), tables = block.moments, _tables(evidence, evidence.pairs.data[rows])
        # Only what the posterior's mean leaves of x can tell its error, in units of its width.
        own, log_sds = scaled(means), (sds + 1e-6 * sds.mean(0) + 1e-300).log()
        basis = torch.cat([torch.ones_like(own[:, :1]), scaled(means, bent=False), own.abs()], 1)
        tables[_ENTRIES] -= basis @ (basis.pinverse() @ tables[_ENTRIES])
        widths = (log_sds - log_sds.median(0).values).mean(1, keepdim=True).exp()
        tables[_ENTRIES] = scaled(tables[_ENTRIES] / widths)
        before, found, least = (errors - errors.mean(0)) ** 2 + 1e-6, {}, 1.0
        for what, table in tables.items():
            after = Ridge(torch.cat([table, 3 * own], 1)).robust(errors)[2] ** 2 + 1e-6
            scores = (before - after).mean(0) * math.sqrt(count) / ((before - after).std(0) + 1e-12)
            p_values = torch.special.ndtr(-scores) * len(tables) * errors.shape[1]
            factors = (before.mean(0) / after.mean(0)).sqrt()
            factors = factors.where(p_values < CHANCES[self.finding], 1.0)
            least = min([least, *p_values[factors >= _OVERALL[0]].tolist()])
            ways = "", "with the other parameters held fixed, "
            for way, some in zip(ways, factors.split(dim), strict=False):
                found[f"{way}a linear rival on {what}"] = torch.cat([some, some.new_ones(1)])
        yield Remark(
            "A linear rival on the entries and on candidate summaries does not do clearly better, "
            "though the data may hold what it cannot find."
        )
        yield from _in_words(found, evidence, _OVERALL, "rival", least)


@register_check
class RivalAtObservation(Check):
    """Whether the rival's errors near the observation are smaller than the posterior's width.

    This is regression ABC (Beaumont et al., 2002), on simulations that training may have seen.
    """

    finding = "information"

    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        if evidence.draws is None or evidence.observed is None:
            return
        if len(theta := evidence.behind.theta.cpu().double()) < 2 * _NEIGHBOURS:
            return
        observed = evidence.posterior.mended(evidence.observed)
        found: dict[str, Tensor] = {}
        for rival in _rivals(_tables(evidence, evidence.behind.data, observed), theta):
            factors = _advantage(rival, theta, torch.from_numpy(evidence.draws), evidence)
            words = f"near the observation a linear rival on {rival.reads}"
            found[words] = factors.maximum(found.get(words, factors))
        yield from _in_words(found, evidence, _LOCAL, "rival_at_observation")


class _Rival(NamedTuple):
    """A regression of ``estimand(theta)`` on the ``table``, whose first row is the observation."""

    reads: str
    table: Tensor
    estimand: Callable[[Tensor], Tensor]
    by_parameter: bool = True


def _rivals(tables: dict[str, Tensor], theta: Tensor) -> Iterator[_Rival]:
    """Each suits another way in which x may depend on theta."""
    yield _Rival(_ENTRIES, tables.pop(_ENTRIES), torch.clone)
    (scaler := Scaler(theta.shape[1:])).fit(theta)

    def bent(theta: Tensor) -> Tensor:
        """In logs, where a parameter spans powers of ten."""
        return scaler(theta).double()

    def terms(theta: Tensor) -> Tensor:
        return torch.cat([bent(theta), products(bent(theta), 2)], 1)

    if tables:  # each parameter's best, side by side
        misses = [_spread(Ridge(one[1:]).robust(bent(theta))[2]) for one in tables.values()]
        best = [list(tables)[index] for index in torch.stack(misses).argmin(0).unique()]
        yield _Rival(" and ".join(best), torch.cat([tables[what] for what in best], 1), bent)
    # Where the posterior is a thin, curved sheet, what the data fix is no line in theta, but the
    # mean of x that theta implies. A quadratic stands in for it.
    if _BENT in tables and 2 in degrees(theta.shape[1], len(theta)):
        slope = Ridge(terms(theta)).robust(tables[_BENT][1:])[0]
        yield _Rival(_BENT, tables[_BENT], lambda theta: terms(theta) @ slope, by_parameter=False)


def _advantage(rival: _Rival, theta: Tensor, draws: Tensor, evidence: Evidence) -> Tensor:
    """``(d + 1,)``: by what factor it cuts the error of each parameter, and of any combination."""
    targets, draws = rival.estimand(theta), rival.estimand(draws)
    near, errors, directions = max(
        _closing_in(rival.table, targets, draws),
        key=lambda fit: _ratio(draws @ fit[2], fit[1] @ fit[2]).max(),
    )
    factors = _ratio(draws @ directions, errors @ directions)
    if factors.max() >= _LOCAL[0]:
        # The observation may just say less than its neighbours, as when it has gaps. So the rival
        # must also beat the posterior's mean on those same rows.
        rows = evidence.behind.take(near)
        block = Block.join(blocks(evidence.posterior, rows, DRAWS_PER_PAIR))
        values = rival.estimand(block.values.flatten(0, 1).cpu().double().nan_to_num())
        values = values.unflatten(0, block.weights.shape)
        means = Block(values, block.weights).moments[0]
        factors = factors.minimum(_ratio((values[0] - means) @ directions, errors @ directions))
    each = factors[:-1] if rival.by_parameter else torch.ones_like(theta[0])
    return torch.cat([each, factors.max()[None]])


def _closing_in(table: Tensor, targets: Tensor, draws: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Fits to ever nearer thirds of the rows, which follow a curved relation ever better.

    Each gives the nearest rows, its errors on them, and directions in which to judge those: the
    axes, and where the ``draws`` are widest beside its errors on the next nearest rows.
    """
    rows, unit = torch.arange(len(targets)), _spread(draws)
    unit = unit.where(unit > 0, 1.0)
    while len(rows) >= 2 * _NEIGHBOURS:
        scale = _spread(targets[rows]) + 1e-12 * unit
        wanted = (targets[rows] - targets[rows].median(0).values) / scale
        slope, intercept, errors, _ = Ridge(table[rows + 1]).robust(wanted)
        # A row pulls the fit without it a little the other way. Where x says nothing, that alone
        # would order the rows, and by their theta; a little noise drowns it.
        estimates = wanted - errors + _OUTER * _spread(errors) * torch.randn_like(errors)
        order = (estimates - table[0] @ slope - intercept).square().sum(1).argsort()
        rows, errors = rows[order], errors[order] * scale
        count = max(_NEIGHBOURS, int(_OUTER * len(rows)))
        spreads = (_covariance(values / unit) for values in (draws, errors[count : 2 * count]))
        widest = torch.from_numpy(linalg.eigh(*spreads)[1][:, -1:])
        directions = torch.cat([torch.eye(len(unit)), widest], 1) / unit[:, None]
        yield rows[:count], errors[:count], directions
        rows = rows[: len(rows) // 3]


def _in_words(
    found: dict[str, Tensor],
    evidence: Evidence,
    limits: tuple[float, float],
    key: str,
    p_value: float | None = None,
) -> Iterator[Fault | Remark]:
    """``found`` has each rival's ``_advantage``, by the words for it."""
    names, fixed = evidence.names, evidence.fixed
    counted = torch.tensor([*(name not in fixed for name in names), not fixed])
    table = torch.stack(list(found.values())).where(counted, 1.0)
    best, most = int(table.amax(1).argmax()), float(table.max())
    each = dict(zip(names, table.amax(0).tolist(), strict=False))
    yield Remark(numbers={key: each, f"{key}_at_most": most})
    cuts = sorted(zip(table[best].tolist(), names, strict=False), reverse=True)
    if cuts[0][0] < max(limits[0], most / limits[0]):
        cuts.insert(0, (most, "a combination of the parameters"))
    told = listed(f"{factor:.2g} times for {name}" for factor, name in cuts if factor >= limits[0])
    summary = (
        f"The data hold more than the posterior used: {list(found)[best]} cuts its error {told}."
    )
    yield Fault(summary, _ADVICE, graded(most, *limits), p_value, about=["waste"])


def _ratio(ours: Tensor, theirs: Tensor) -> Tensor:
    """Of each column's spreads; at most 1,000."""
    spread = _spread(ours)
    return spread / (_spread(theirs) + 1e-3 * spread + 1e-300)


def _spread(table: Tensor) -> Tensor:
    """Each column's winsorised sd."""
    ordered, outer = table.numpy().T.copy(), int(_OUTER / 2 * len(table))
    ordered.partition([outer, -1 - outer])
    inner = ordered.clip(ordered[:, [outer]], ordered[:, [-1 - outer]])
    return torch.from_numpy((inner - inner[:, :1]).std(1))


def _covariance(table: Tensor) -> Tensor:
    """Positive definite, and without the outer rows."""
    table = table - table.median(0).values
    order = (table / (_spread(table) + 1e-12)).square().sum(1).argsort()
    inner = table[order[: int((1 - _OUTER) * len(table))]]
    covariance = inner.T @ inner / len(inner)
    return covariance + torch.diag(1e-9 * (1 + covariance.diagonal()))
