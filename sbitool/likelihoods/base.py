"""What a likelihood needs in order to compete for a place in the pool."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from ..data import Dataset, Layout
from ..estimators.factor import FACTORS, Factor
from ..priors import BasePrior
from ..training.placement import Placement

Tuning = int | Tensor | None  # such as a number of epochs, or a kernel's parameters


@dataclass(frozen=True)
class Setting:
    """What a likelihood may use beside its pairs. All rows are usable, and on the host.

    Attributes:
        prior: On the posterior's device, where the likelihood must live too.
        flow: What it would be pooled with.
        held_out: The pairs that will judge it. It may stop its training by them.
        frame: ``(d + 1, d)``: whitens ``u`` of the flow's posterior at the observation.
        wider: Pairs of the rounds that lay too far away to teach the flow.
        coarse: Pairs of a cheap simulator.
        training: The user's arguments of ``train``.
        placement: Chooses where a network trains.
        steering: Whether the fit only steers the next round, and so may be rougher.
        tuning: What the stage that won had chosen, when the winner is fitted to other pairs.
    """

    prior: BasePrior
    flow: Factor
    held_out: Dataset
    frame: Tensor
    wider: Sequence[Dataset] = ()
    coarse: Dataset | None = None
    training: Mapping[str, object] = field(default_factory=dict)
    placement: Placement | None = None
    steering: bool = False
    tuning: Tuning = None


class Likelihood(Factor):
    """A model of ``p(x | theta)``. Once it is registered, ``infer`` tries it against the flow.

    A subclass has ``fit``, and as a factor it has ``given``. Constants in theta do not matter.

    Attributes:
        title: Its name in ``posterior.choices``, if that is not its ``kind``.
        steers: Whether to try it after every round, for as long as it helps.
        least_gain: From which it helps, in nats for each parameter. A cheap one need only win.
        is_cheap: Whether to try it however few rows are held out, and to fit it again with them.
        is_local: Whether it holds only near the posterior of ``Setting.frame``.
        needs_flow: Whether it can be trusted only where the flow has mass.
        has_false_hills: Whether it may rise again far from its pairs, so that the flow has a veto.
        stacking_weights: The powers that it may get in the pool.
    """

    title: ClassVar[str] = ""
    steers: ClassVar[bool] = False
    least_gain: ClassVar[float] = 0.05
    is_cheap: ClassVar[bool] = False
    is_local: ClassVar[bool] = False
    needs_flow: ClassVar[bool] = False
    has_false_hills: ClassVar[bool] = False
    stacking_weights: ClassVar[tuple[float, ...]] = (1.0, 0.75, 0.5, 0.25)

    @classmethod
    def suits(cls, layout: Layout, rows: int) -> bool:
        """Whether it can model such data at all. Whether it helps is for held-out pairs to say."""
        return True

    @classmethod
    def fit(cls, pairs: Dataset, setting: Setting) -> Factor:
        """The likelihood that these pairs teach. Torch's global generator is seeded."""
        raise NotImplementedError

    @classmethod
    def stages(cls, pairs: Dataset, setting: Setting) -> Iterator[tuple[Factor, Tuning]]:
        """Ever dearer fits, each with its tuning. They go on while they gain on the leader."""
        yield cls.fit(pairs, setting), None


def title_of(candidate: type[Likelihood]) -> str:
    return candidate.title or candidate.kind


def registered_likelihoods() -> list[type[Likelihood]]:
    """The cheap ones first, and then those that steer."""
    found = (one for one in FACTORS.values() if issubclass(one, Likelihood))
    return sorted(found, key=lambda one: (not one.is_cheap, not one.steers))
