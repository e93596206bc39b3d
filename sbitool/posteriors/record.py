"""What a posterior remembers of the work behind it. Its file keeps doubts and choices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from .._options import Json, TrainOptions
from .._rule import Choice
from ..data import Dataset
from ..predictive.screen import Screen
from .mixture import Mixture
from .trials import TrialSets

MOST_HELD_OUT = 2000


class Remakes(Protocol):
    """``inference.recipe.Recipe``, as far as a posterior and its checks need it."""

    @property
    def training(self) -> TrainOptions: ...

    def with_training(self, **options: Any) -> Self: ...

    def fit(self, pairs: Dataset, seed: int) -> Any: ...

    def then(self, step: Callable[[Any, Dataset, int], Any]) -> Self: ...


@dataclass
class Record:
    """Raw rows are kept on the host, at their own precision.

    Attributes:
        held_out: The validation pairs that can test the posterior.
        held_out_proposal: What their theta came from, if that was not the posterior's prior.
        pairs: All the pairs of the last training, if they are few.
        recipe: Makes a posterior from other pairs, as this one was made.
        training_hashes: Of the thetas that trained it.
        simulations: All that ``infer`` ran, failed rows included.
        screen: The tests of an observation, once fitted to the simulations. A file keeps them.
        proposals: Each round's rows, reused ones too, with the mixture that they came from.
        doubts: The warnings of training and of the rounds, by what each is about.
        choices: What was tried after the estimator had been trained, such as likelihoods to pool.
        rounds: For each round, the ``simulations`` so far, and the ``mean`` and ``sd`` of ``u``
            at ``observed``.
        trial_sets: What ``infer`` set aside to test the likelihood at the real number of trials.
    """

    held_out: Dataset | None = None
    held_out_proposal: Any = None
    pairs: Dataset | None = None
    recipe: Remakes | None = None
    training_hashes: np.ndarray | None = None
    simulations: Dataset | None = None
    screen: Screen | None = None
    proposals: list[tuple[Dataset, Mixture]] = field(default_factory=list)
    doubts: dict[str, str] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    rounds: list[Json] = field(default_factory=list)
    observed: Dataset | None = None
    trial_sets: TrialSets | None = None
