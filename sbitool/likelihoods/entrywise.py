"""A likelihood of one entry, summed over a series."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._threads import side_by_side
from ..data import Dataset, Layout
from ..estimators.factor import Bound, Factor, register
from ..summaries.entrywise import Entrywise
from ..summaries.entrywise_density import BLOCK, STAGES, EntryDensity
from ..summaries.entrywise_inputs import is_readable
from .base import Likelihood, Setting
from .synthetic import is_short

_ENTRIES_A_PASS = 20  # that cost as much as a pass of the default flow


@register
class EntrywiseLikelihood(Likelihood):
    """An ``EntryDensity`` with this ``state``, for data of this ``layout``.

    If the flow reads x through such a density, the two share it, and one that lost as a summary
    goes on from its trial. Beyond the region of its pairs it knows nothing, and falls off.
    """

    kind = "entrywise likelihood"
    stacking_weights = (1.0,)  # its errors add up, so it has to do as well as the flow
    has_false_hills = True

    def __init__(
        self,
        layout: list[dict[str, object]],
        inputs: Sequence[Sequence[int]],
        state: dict[str, Tensor],
    ) -> None:
        super().__init__()
        self.layout = Layout.build(layout)
        (part,) = self.layout.x
        self.density = EntryDensity(part, self.layout, len(state["middle"]), inputs)
        self.density.load_state_dict(state)

    def arguments(self) -> dict[str, object]:
        layout, density = self.layout.describe(), self.density
        return {"layout": layout, "inputs": density.chosen, "state": density.state_dict()}

    @property
    def cost(self) -> float:
        return self.density.steps.field.entries / _ENTRIES_A_PASS

    @classmethod
    def suits(cls, layout: Layout, rows: int) -> bool:
        field, *others = layout.x.values()
        return is_readable(field) and not (others or field.missing or is_short(layout))

    @classmethod
    def of(cls, density: EntryDensity, layout: Layout) -> EntrywiseLikelihood:
        return cls(layout.describe(), density.chosen, density.state_dict())

    @classmethod
    def within(cls, flow: Factor, layout: Layout) -> EntrywiseLikelihood | None:
        """That of the density through which the ``flow`` reads x, if x has no other part."""
        shared = (one for one in flow.modules() if isinstance(one, EntryDensity))
        return next((cls.of(one, layout) for one in shared if len(layout.x) == 1), None)

    @classmethod
    def fit(cls, pairs: Dataset, setting: Setting) -> Factor:
        fits = cls.stages(pairs, setting)
        return next(factor for factor, stage in fits if stage >= (setting.tuning or len(STAGES)))

    @classmethod
    def stages(cls, pairs: Dataset, setting: Setting) -> Iterator[tuple[Factor, int]]:
        if shared := cls.within(setting.flow, pairs.layout):
            yield shared, len(STAGES)
            return
        data = Dataset.join([pairs, *setting.wider])
        u = setting.prior.bijection().cpu().unconstrain(data.theta)[0].float()
        tried = (one for one in getattr(setting.flow, "tried", ()) if isinstance(one, Entrywise))
        begun = [copy.deepcopy(one.density) for one in tried if one.density.stage]
        (density,) = begun or [EntryDensity(next(iter(data.x)), pairs.layout, u.shape[1], None)]
        for stage in range(density.stage or 1, len(STAGES) + 1):
            if density.stage < stage:
                density.learn(data, u, len(pairs))
            yield cls.of(density, pairs.layout), stage

    def given(self, observed: Dataset) -> Bound:
        density, rows = self.density, self.density.encode(observed)
        points = max(1, BLOCK // rows.seen.shape[1])

        def log_density(u: Tensor) -> Tensor:
            w = density.whitened(u).expand(len(observed), -1, -1)
            beyond = (w.norm(dim=2) - density.radius).relu()
            w = w * (density.radius / (density.radius + beyond))[..., None]
            size = max(1, points // w.shape[1])

            def summed(start: int) -> Tensor:
                some = rows.take(slice(start, start + size))
                blocks = w[start : start + size, :, None].split(points, 1)
                sums = side_by_side(lambda block: density.by_step(block, some).sum(2), blocks)
                return torch.cat(sums, 1)

            return torch.cat(side_by_side(summed, range(0, len(w), size))) - beyond.square()

        return Bound(log_density)
