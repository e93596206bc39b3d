"""After the last round: a learned likelihood corrects the flow, as far as held-out pairs favour it.

Near one observation the likelihood is often the simpler function, and the two networks err apart.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._random import seeded
from ..estimators import Estimator, posterior_nn
from ..posteriors import Posterior
from ..posteriors.target import Blend, Target
from .job import Job, quietly
from .methods import NLE

_MOST_ENTRIES = 64  # at 100, the likelihood took many times longer than all the rounds
_ENSEMBLE = 2
_SHARES = (0.25, 0.5, 0.75, 1.0)
_PAIRS, _RIVALS = 600, 255
_LEAST_GAIN = 0.005  # nats
_TRIAL_DRAWS, _LEAST_EFFECTIVE = 8192, 40


def blend_in_likelihood(job: Job, posterior: Posterior, rounds: list[int], seed: int) -> float:
    """Correct the flow that ``seed`` trained on these rounds, and return the likelihood's share."""
    target, held_out = posterior.target, posterior.held_out
    left_to_us = job.estimator is None and target.estimator.kind == "npe"
    if not left_to_us or held_out is None or math.prod(posterior.x_shape) > _MOST_ENTRIES:
        return 0.0
    trainer = NLE(job.prior, posterior_nn(ensemble=_ENSEMBLE), job.device, job.show_progress_bars)
    # The same seed holds out the same rows.
    options = {"seed": seed, **job.training, "checkpoint": None, "callbacks": ()}
    with quietly():
        for number in rounds:
            trainer.append_simulations(*job.pairs[number])
        likelihood = trainer.train(**options)
        with seeded(seed, job.device), torch.no_grad():
            for share in _rank_shares(target, likelihood, *held_out):
                target.blend = Blend(likelihood, share)
                # Where the two disagree altogether, the wider flow is the safer answer.
                weights = posterior.given(None).propose(_TRIAL_DRAWS)[1].softmax(1)
                if 1 / weights.square().sum() >= _LEAST_EFFECTIVE:
                    return share
    target.blend = None
    return 0.0


def _rank_shares(target: Target, likelihood: Estimator, theta: Tensor, x: Tensor) -> list[float]:
    """The shares that predict held-out theta better than the flow alone, the best first.

    Each true theta competes with the flow's own draws for its x. That needs no normaliser, and a
    likelihood that is wrong where the flow has mass loses for it.
    """
    assert target.proposals is not None
    flow, theta, x = target.estimator, theta[:_PAIRS], x[:_PAIRS]
    context = flow.encode(x)
    u = torch.cat([flow.unbounded(theta)[0][:, None], flow.draw(_RIVALS, context)], 1)
    joint = likelihood.log_density(u, likelihood.encode(x))
    joint += target.proposals.log_prob(u, target.log_prior(u)) + target.log_chance(u)
    ratios = (joint - flow.log_density(u, context)).nan_to_num(-1e9, -1e9, -1e9)

    def gain(share: float) -> float:
        gains = (share * ratios).log_softmax(1)[:, 0] + math.log(1 + _RIVALS)
        return float(gains.clamp(min=-10).mean())  # so that one wild pair does not decide

    return sorted((s for s in _SHARES if gain(s) > _LEAST_GAIN), key=gain, reverse=True)
