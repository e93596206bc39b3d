"""How ``infer`` learns from the rounds: the flow, the likelihoods pooled with it, and the refit."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from .._messages import quietly, say
from .._noise_text import Stated
from .._options import Json, TrainOptions
from .._tensors import Array
from ..data import Dataset, Layout
from ..diagnostics.findings import ENOUGH_PAIRS
from ..estimators import Estimator, EstimatorSpec, posterior_nn
from ..estimators.reader import Reader
from ..inference.recipe import Recipe, Settled
from ..likelihoods.base import Likelihood
from ..posteriors import Posterior
from ..posteriors.proposals import after_rounds
from ..priors import BasePrior
from ..summaries.own import Function
from ..training.placement import Placement
from .loop import Round
from .pooling import pool_likelihoods
from .proposals import Proposal
from .sharing import share_likelihood

_ENSEMBLE = 3
_HELD_OUT = 0.1, 0.2  # the least share of the pairs, and the most


@dataclass(frozen=True)
class Observed:
    """The user's data, as they gave them. As a step of a recipe, it makes them the default."""

    x: Array
    context: Array

    def rows(self, layout: Layout) -> Dataset:
        """Checked against simulations of this ``layout``, on the host."""
        reader = Reader.build(posterior_nn(embedding_net="none"), layout)
        return reader.observations(self.x, self.context).cpu()

    def __call__(self, posterior: Posterior, pairs: Dataset, seed: int) -> Posterior:
        return posterior.set_default_x(self.x, context=self.context).vouched()


def undo_proposals(pooled: Proposal, posterior: Posterior, *_: object) -> Posterior:
    """The step that weights a posterior by the prior over the ``pooled`` proposals."""
    product = after_rounds(posterior.product, posterior.prior, pooled.mixture)
    posterior = posterior.changed(product=product)
    posterior.record.held_out_proposal = pooled if len(pooled.mixture.weights) else None
    return posterior


def losses_of(history: list[Round], latest: Posterior) -> list[Json]:
    """Each round's training, with the count of its own simulations and of all that trained."""
    entry = latest.history[-1]
    counts = {"num_simulations": len(history[-1].pairs), "trained_on": entry["num_simulations"]}
    return [
        *(one.notes["history"] for one in history[:-1] if "history" in one.notes),
        entry | counts,
    ]


@dataclass(frozen=True)
class Learning:
    """``quick`` steers, and ``final`` answers.

    Attributes:
        automatic: Whether the estimator and the method were left to us. If not, they serve alone.
        coarse: Pairs of a cheap simulator.
    """

    quick: Recipe
    final: Recipe
    automatic: bool
    coarse: Dataset | None = None

    @classmethod
    def of(
        cls,
        prior: BasePrior,
        estimator: EstimatorSpec | Estimator | str | None,
        method: str,
        training: TrainOptions,
        placement: Placement,
        show: bool,
    ) -> Learning:
        def recipe(ensemble: int) -> Recipe:
            spec = posterior_nn(ensemble=ensemble) if estimator is None else estimator
            spec = posterior_nn(spec) if isinstance(spec, str) else spec
            return Recipe(prior, spec, method, training, placement, show)

        return cls(recipe(1), recipe(_ENSEMBLE), estimator is None and method == "npe")

    def having(
        self, robust: bool, noise: Stated | None, summaries: Mapping[str, Function] | None
    ) -> Learning:
        """With those arguments of ``infer`` that belong to the estimator's description."""
        asked = posterior_nn(robust=robust, noise=noise, summaries=summaries)
        names = ("robust", "noise", "summaries")
        given = {name: value for name in names if (value := getattr(asked, name))}

        def changed(recipe: Recipe) -> Recipe:
            if isinstance(start := recipe.estimator, EstimatorSpec):
                start = replace(start, **given)
            elif isinstance(start, Estimator):
                if asked.summaries or (robust and not start.spec.robust):
                    raise ValueError(
                        "A trained estimator already reads x in its own way, so it takes no "
                        "summaries= or robust=. Pass what posterior_nn returns."
                    )
                start = copy.deepcopy(start)
                start.spec = replace(start.spec, **given)
            return replace(recipe, estimator=start)

        return replace(self, quick=changed(self.quick), final=changed(self.final))

    def fit(self, recipe: Recipe, pairs: Dataset, seed: int) -> Posterior:
        """Hold out enough pairs for a check, or as many as can be spared until the refit."""
        share = ENOUGH_PAIRS / max(int(pairs.usable().sum()), 1)
        if self.automatic and share > _HELD_OUT[0] and not recipe.training.validation_fraction:
            recipe = recipe.with_training(validation_fraction=min(share, _HELD_OUT[1]))
        return recipe.fit(pairs, seed)

    def pooled(
        self,
        flow: Posterior,
        pairs: Dataset,
        seed: int,
        wider: Sequence[Dataset] = (),
        candidates: Sequence[type[Likelihood]] | None = None,
    ) -> Posterior:
        """With those that win. Given ``candidates`` only steer, and the user is not told."""
        if not self.automatic:
            return flow
        recipe = flow.record.recipe
        assert isinstance(recipe, Recipe)
        pool = partial(
            pool_likelihoods,
            candidates=candidates,
            wider=wider,
            coarse=self.coarse,
            training=vars(recipe.training),
            placement=recipe.placement,
            steering=candidates is not None,
        )
        posterior, step = (pool if flow.observed else share_likelihood)(flow, pairs, seed)
        posterior.record.recipe = recipe.then(step) if step else recipe
        for choice in posterior.record.choices if self.final.show and candidates is None else ():
            if choice.used:
                say(f"The {choice.candidate} is pooled with the flow ({choice.reason}).")
        return posterior

    def refitted(self, posterior: Posterior, pairs: Dataset, seed: int) -> Posterior:
        """Held-out pairs that are too few for a check have made their choices, and now train too.

        Networks start afresh, since to go on would learn the other pairs by heart.
        """
        record, recipe = posterior.record, posterior.record.recipe
        assert isinstance(recipe, Recipe)
        if not (self.automatic and record.pairs) or len(record.held_out or ()) >= ENOUGH_PAIRS:
            return posterior
        with quietly():
            refit = replace(recipe, settled=Settled.by(posterior)).fit(pairs, seed)
        own = refit.record
        refit.record = replace(record, recipe=own.recipe, training_hashes=own.training_hashes)
        refit.history = posterior.history
        return refit
