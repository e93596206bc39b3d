"""The information finding: what did the posterior learn?

The posterior and the prior each forecast the true parameters, and are scored by the continuous
ranked probability score (CRPS). The gain is the share of the prior's score that the posterior
saves. For calibrated Gaussians that is one minus the ratio of their sds. Unlike that ratio, it
credits a posterior with several modes, and gives nothing for being narrow in the wrong place.
Jointly the score is the distance from the truth to the nearest draw, which credits a thin ring.
A small gain may be the network's fault, so it says nothing of the data. ``rival.py`` asks them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import special
from torch import Tensor

from .._messages import listed
from .._tensors import to_device
from .adapter import ENOUGH_PAIRS
from .blocks import on_host
from .checks import CHANCES, RARER, Check, Fault, Remark, register_check
from .evidence import Evidence
from .pairs import LEAST_PAIRS

_LITTLE_GAIN, _LEAST_GAIN, _NOTABLE = 0.01, 0.05, 0.15


@register_check
class AgainstThePrior(Check):
    """Here the posterior has to prove itself: a gain counts only if it is clearly no chance."""

    finding = "information"

    def __call__(self, evidence: Evidence) -> Iterator[Fault | Remark]:
        names, count = evidence.names, len(evidence.pairs)
        gains, p_values = _gains(evidence.block.values, evidence.prior_draws)
        clear = (p_values < CHANCES[self.finding] / RARER) & (count >= LEAST_PAIRS)
        learned, joint = (clear & (gains >= _LEAST_GAIN))[:-1], float(gains[-1])
        parameters = {
            name: {"gain": float(gain), "p_value": float(p), "informed": bool(flag)}
            for name, gain, p, flag in zip(names, gains, p_values, learned, strict=False)
        }
        yield Remark(numbers={"num_pairs": count, "parameters": parameters, "joint_gain": joint})
        advice = (
            "Make sure that each row of x was simulated from the same row of theta. "
            "Then try more simulations, or summaries that suit the data."
        )
        if learned.any():
            yield _learned(names, gains[:-1], learned)
        elif clear[-1] and joint >= _NOTABLE and len(names) > 1:
            summary = (
                "The posterior ties the parameters together, though it narrows none alone: the "
                f"nearest draw is {joint:.0%} closer to the truth than the prior's."
            )
            yield Remark(summary, "Report the joint posterior, not its margins.", always=True)
        elif count < ENOUGH_PAIRS:
            summary = f"{count} pairs are too few to tell what the posterior gains on the prior."
            yield Fault(summary, f"Check on at least {ENOUGH_PAIRS} pairs.")
        elif (best := (gains * clear)[:-1].max()) >= _LITTLE_GAIN:
            summary = (
                f"The posterior learned little: it cuts the prior's error by {best:.0%} at most."
            )
            yield Fault(summary, advice)
        else:
            summary = "The posterior learned nothing: for no parameter is it better than the prior."
            yield Fault(summary, advice, "fail")


def _gains(values: Tensor, prior_draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Of each parameter and then of all: the gain, and its p-value times their number.

    ``values`` are a block's. The ``prior_draws`` may be its truths, in their order.
    """
    count, dim = values.shape[1:]
    prior_draws = to_device(prior_draws, values.device).to(values.dtype)
    table = prior_draws.T.sort().values.contiguous()

    def quantiles(points: Tensor) -> Tensor:
        """In the prior's, units and heavy tails do not matter."""
        columns = points.flatten(0, -2).T.contiguous()
        below, through = (torch.searchsorted(table, columns, right=r) for r in (False, True))
        return ((below + through) / (2 * len(prior_draws))).T.reshape(points.shape)

    def scores(truths: Tensor, draws: Tensor) -> np.ndarray:
        """``(2, n, d + 1)``: the error, and the width."""
        width = (draws - draws.roll(len(draws) // 2, 0)).abs().mean(0) / 2
        error = (draws - truths).abs().mean(0) - width
        nearest = [(draws[1:] - at).norm(dim=-1, keepdim=True).amin(0) for at in (truths, draws[0])]
        return on_host(torch.cat([torch.stack([error, width]), torch.stack(nearest)], -1))

    values = quantiles(values)
    others = torch.arange(count) + torch.randint(
        1, max(len(prior_draws), 2), values[1:, :, 0].shape
    )
    after = scores(values[0], values[1:])
    before = scores(values[0], quantiles(prior_draws)[(others % len(prior_draws)).to(table.device)])
    # The two gains agree under calibration. A network that learned nothing can earn a little of
    # the first by a lucky slope, but it is then no narrower than the prior.
    saved, usual = before - after, before.mean(1)
    gains = (saved.mean(1) / np.where(usual > 0, usual, np.inf)).min(0)
    statistics = saved[0].mean(0) * math.sqrt(count - 1) / np.maximum(saved[0].std(0), 1e-12)
    return gains, np.minimum(1.0, dim * special.stdtr(max(count - 1, 1), -statistics))


def _learned(names: list[str], gains: np.ndarray, learned: np.ndarray) -> Remark:
    summary = f"The posterior cuts the prior's error by {_shares(names, gains, learned)}."
    if learned.all():
        return Remark(summary, "Nothing to do: every parameter was learned.", always=True)
    summary += f" On these pairs it shows no clear gain for {listed(np.compress(~learned, names))}."
    advice = (
        "The data may hold more than this posterior learned. Try summaries that suit them, or "
        "rounds at the observation with infer(observed=)."
    )
    return Remark(summary, advice, always=True)


def _shares(names: list[str], shares: np.ndarray, told: np.ndarray) -> str:
    order = [index for index in np.argsort(-shares) if told[index]]
    return listed(f"{min(shares[i], 0.99):.0%} for {names[i]}" for i in order)  # none is exact


@register_check
class NarrowingInRounds(Check):
    """A note on what more simulations would buy, from the last quarter of the rounds."""

    finding = "information"

    def __call__(self, evidence: Evidence) -> list[Fault]:
        if len(rounds := evidence.posterior.record.rounds) > 1 and not evidence.fixed:
            earlier, last = rounds[-1 - max(1, len(rounds) // 4)], rounds[-1]
            cuts = on_host(1 - last["sd"] / earlier["sd"])
            news = f"no parameter narrowed by over {_NOTABLE:.0%}"
            if shares := _shares(evidence.names, cuts, cuts > _NOTABLE):
                news = f"the posterior was still narrowing, by {shares}, so more would likely help"
            span = f"From {earlier['simulations']:,} to {last['simulations']:,} simulations"
            evidence.notes.append(f"{span} {news}.")
        return []
