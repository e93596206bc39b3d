"""What the summaries of things at unknown places share: there may be several."""

from __future__ import annotations

import torch
from torch import Tensor

from .._rule import winner
from ..data import Layout
from ..regression.ridge import Ridge, student_scores
from .grid import GridSummary

_MOST = 4
_LEAST_GAIN = 0.3  # nats a pair, for which a further thing is read


class Located(GridSummary):
    """Things are found in turn, each in what the others leave (Högbom 1974), and read one by one.

    Attributes:
        count: Of the things in a grid.
        order: The axis along which they are sorted, or -1 for the strongest first.
    """

    count: Tensor
    order: Tensor

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        self.register_buffer("count", torch.tensor(1))
        self.register_buffer("order", torch.tensor(-1))

    def strongest(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Its place ``(n, axes)`` as a share of each side, and the thing itself, as grids."""
        raise NotImplementedError

    def columns_of_one(self, grids: Tensor, size: Tensor) -> Tensor:
        """As ``columns``, where there is just one."""
        raise NotImplementedError

    def fit_count(self, grids: Tensor, u: Tensor) -> None:
        """A further thing is read for as long as its place tells more of ``u``."""
        place, thing = self.strongest(grids)
        places, best = place[:, None], scores_of(place, u)
        self.count, self.order = torch.tensor(1), torch.tensor(-1)
        for count in range(2, _MOST + 1):
            place, thing = self.strongest(grids := grids - thing)
            places = torch.cat([places, place[:, None]], 1)
            orders = range(-1, len(self.sides))
            scores = [scores_of(_sorted(places, places, one).flatten(1), u) for one in orders]
            index = winner(scores)
            if not winner([best + _LEAST_GAIN, scores[index]]):
                break
            best = scores[index]
            self.count, self.order = torch.tensor(count), torch.tensor(orders[index])

    def columns(self, grids: Tensor, size: Tensor) -> Tensor:
        if (count := int(self.count)) == 1:
            return self.columns_of_one(grids, size)
        places, things = [grids[:, :0]] * count, [torch.zeros_like(grids)] * count
        for turn in [*range(count)] * 2:  # the first were disturbed by those that came later
            places[turn], thing = self.strongest(grids := grids + things[turn])
            grids, things[turn] = grids - thing, thing
        ordered = _sorted(torch.stack(things, 1), torch.stack(places, 1), int(self.order))
        return torch.cat([self.columns_of_one(grids + one, size) for one in ordered.unbind(1)], 1)


def scores_of(places: Tensor, u: Tensor) -> Tensor:
    """``(n,)``: how well ``places (n, k)``, as shares of the sides, predict each left-out ``u``."""
    return student_scores(Ridge(4 * places).student(u)[1])[0]


def _sorted(things: Tensor, places: Tensor, axis: int) -> Tensor:
    if axis < 0:
        return things
    rows = torch.arange(len(things), device=things.device)
    return things[rows[:, None], places[..., axis].argsort(1)]
