"""Draws straight from the estimator, resampled where they carry weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._messages import Progress
from .._random import Stream
from .._threads import one_thread
from ..estimators import Estimator
from ..estimators.reach import Objection
from ..samplers.weights import effective_size, systematic
from .conditional import Conditional
from .product import parts_of
from .refusal import refusal
from .runs import WeightedRuns

WeightedDraws = tuple[Tensor, Tensor]  # ``(m, r, d)``, and their log-weights ``(m, r)``
DEAR = 1000.0  # the cost of the user's likelihood, which was too dear for MCMC
LEAST_SIZE = 200  # weights that are worth less have collapsed
_BLOCK = 2**15
_MOST_PROPOSED = 2**16
_MOST_PER_DRAW = 32  # of weights that cost next to nothing; half as many if they need a network


def draw_in_blocks(
    given: Conditional, count: int, stream: Stream, show_progress: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """As ``draw_directly``, in bounded memory."""
    if len(given) == 1 and count <= _BLOCK:
        return draw_directly(given, count, stream)
    counts = [min(_BLOCK, count - done) for done in range(0, count, _BLOCK)]
    draws, reports = [], []
    with Progress("Sampling", len(given) * count, show_progress) as progress:
        for part in given.split(max(1, _BLOCK // max(count, 256))):
            blocks = []
            for size in counts:
                blocks.append(draw_directly(part, size, stream))
                progress.advance(len(part) * size)
            draws.append(torch.cat([u for u, _ in blocks], 1))
            reports.append(blocks[0][1])
    diagnostics = {name: torch.cat([report[name] for report in reports]) for name in reports[0]}
    return torch.cat(draws), diagnostics


def draw_directly(
    given: Conditional, count: int, stream: Stream
) -> tuple[Tensor, dict[str, Tensor]]:
    """``(m, count, d)`` draws of ``u``, and the diagnostics of any weights."""
    if isinstance(given.factor, Estimator):
        return given.weighted_draws(count, stream)[0], {}
    return _resampled(given, count, stream)


@one_thread()
def _resampled(given: Conditional, count: int, stream: Stream) -> tuple[Tensor, dict[str, Tensor]]:
    propose = partial(given.weighted_draws, stream=stream)
    first = propose(max(2 * count, 4096 // len(given), 256))
    if runs := parts_of(given.factor, WeightedRuns):  # more of their draws would only recur
        u, sizes, _ = _picked(*first, count, stream)
        return u, {"ess": sizes / first[1].shape[1] * runs[0].facts["ess"]}
    # Repeats do little harm to a batch's intervals, and less than thousands more dear evaluations.
    dear, per_draw = given.cost >= DEAR, _MOST_PER_DRAW // (1 if given.cost <= 1 else 2)
    distinct = len(given) == 1 and not dear
    u, sizes, log_means = resample(first, propose, count, stream, distinct, per_draw)
    return u, {"ess": sizes} | ({"log_evidence": log_means} if dear else {})


def resample(
    first: WeightedDraws,
    propose: Callable[[int], WeightedDraws],
    count: int,
    stream: Stream,
    distinct: bool = True,
    most_per_draw: int = _MOST_PER_DRAW,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sampling importance resampling: ``(m, count, d)`` draws, and for each of the ``m`` rows the
    weights' effective size and the log of their mean.

    The ``first`` proposals grow, up to a bound, until they are worth about their first number, and
    with ``distinct`` until hardly a draw is repeated.
    """
    rows, size = first[1].shape
    most = max(_MOST_PROPOSED // rows, 4 * size, most_per_draw * count)
    return _picked(*grown(first, propose, size, most, count * distinct), count, stream)


def grown(
    first: WeightedDraws,
    propose: Callable[[int], WeightedDraws],
    wanted: float,
    most: int,
    distinct: int = 0,
) -> WeightedDraws:
    """Until each row is worth about ``wanted`` and gives ``distinct`` draws, or has ``most``."""
    u, log_weights = first
    while True:
        exact = log_weights.cpu().double()
        worst, size = float(effective_size(exact).min()), u.shape[1]
        repeats = (distinct * exact.softmax(1).nan_to_num() - 1).relu().sum() > 0.002 * distinct
        if (worst >= 0.75 * wanted and not repeats) or size >= most:
            return u, log_weights
        growth = min(max(wanted / max(worst, 1.0) - 1, 1.0 if repeats else 0.0), 4)
        more, more_log_weights = propose(min(most - size, math.ceil(size * growth)))
        u = torch.cat([u, more], 1)
        log_weights = torch.cat([log_weights, more_log_weights], 1)


def _picked(
    u: Tensor, log_weights: Tensor, count: int, stream: Stream
) -> tuple[Tensor, Tensor, Tensor]:
    exact, size = log_weights.detach().cpu().double(), u.shape[1]
    index = systematic(exact.softmax(1).nan_to_num(1 / size).numpy(), stream.numpy, count)
    picks = torch.from_numpy(index)[:, stream.permutation(count), None].to(u.device)
    draws = u.gather(1, picks.expand(-1, -1, u.shape[-1]))
    return draws, effective_size(exact), exact.logsumexp(1) - math.log(size)


def collapse(sizes: Tensor, count: int) -> Objection:
    """To the rows whose weights, of these effective ``sizes``, cannot give ``count`` draws."""
    return Objection(
        (sizes < max(min(count / 4, LEAST_SIZE), 10)).cpu().numpy(),
        "the importance weights collapsed onto a few draws, with an effective sample size of "
        f"{float(sizes.min()):.1f}",
        "Check the observation and the prior, or train on more simulations near the observation, "
        "from that prior.",
    )


def check_weights(sizes: Tensor, count: int) -> None:
    if error := refusal([collapse(sizes, count)]):
        raise error
