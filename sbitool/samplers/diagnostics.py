"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al., 2021)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._messages import listed, warn

MOST_R_HAT = 1.05
LEAST_ESS = 100


def convergence(draws: Tensor) -> dict[str, Tensor]:
    """``r_hat`` and ``ess``, each ``(*batch, d)``, of draws ``(n, chains, *batch, d)``.

    Both are NaN for fewer than four draws a chain.
    """
    half = len(draws) // 2
    if half < 2:
        unknown = torch.full(draws.shape[2:], torch.nan, device=draws.device)
        return {"r_hat": unknown, "ess": unknown.clone()}
    host = draws.detach().cpu().double().flatten(2)
    halves = torch.cat([host[:half], host[-half:]], 1).permute(2, 1, 0)  # (columns, chains, n)
    bulk = _normal_scores(halves)
    tails = _normal_scores((halves - halves.flatten(1).median(1).values[:, None, None]).abs())
    r_hat = torch.maximum(_r_hat(bulk), _r_hat(tails))
    found = {"r_hat": r_hat, "ess": _ess(bulk)}
    return {k: v.float().reshape(draws.shape[2:]).to(draws.device) for k, v in found.items()}


def _normal_scores(chains: Tensor) -> Tensor:
    values = chains.flatten(1).contiguous()
    ordered = values.sort(1).values
    ends = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    ranks = (ends.double() + 1) / 2  # ties share their mean rank
    return torch.special.ndtri((ranks - 3 / 8) / (values.shape[1] + 1 / 4)).reshape(chains.shape)


def _variances(chains: Tensor) -> tuple[Tensor, Tensor]:
    """The variance within a chain, and the estimate of the whole target's."""
    return chains.var(2).mean(1), chains.var(2, correction=0).mean(1) + chains.mean(2).var(1)


def _r_hat(chains: Tensor) -> Tensor:
    within, whole = _variances(chains)
    return torch.where(whole > 0, (whole / within).sqrt(), 1)


def _ess(chains: Tensor) -> Tensor:
    length, total = chains.shape[2], chains[0].numel()
    spectrum = torch.fft.rfft(chains - chains.mean(2, keepdim=True), 2 * length)
    covariance = torch.fft.irfft(spectrum.abs().square().mean(1))[:, :length] / length
    within, whole = _variances(chains)
    correlation = 1 - (within[:, None] - covariance) / whole[:, None]
    correlation[:, 0] = 1
    # Geyer's rule: add up pairs of lags while they stay positive, and never let them rise.
    pairs = correlation[:, : length // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    time = 2 * pairs.cummin(1).values.clamp_min(0).sum(1) - 1
    least_time = 1 / torch.tensor(total).log10()
    return torch.where(whole > 0, total / time.clamp_min(least_time), total)


def warn_if_poor(diagnostics: Mapping[str, Tensor], names: Sequence[str]) -> None:
    """Warn, naming the parameters, if the chains disagree or hold few effective draws."""
    r_hat, ess = (diagnostics[key].cpu().reshape(-1, len(names)) for key in ("r_hat", "ess"))
    poor = (r_hat > MOST_R_HAT) | (ess < LEAST_ESS)
    if not poor.any():
        return
    which = listed(name for name, bad in zip(names, poor.any(0), strict=True) if bad)
    if len(poor) > 1:
        which += f" (observations {listed(poor.any(1).nonzero()[:, 0].tolist())})"
    warn(
        f"MCMC has mixed poorly for {which}: R-hat is up to {float(r_hat.max()):.2f} and the "
        f"effective sample size (ESS) as low as {float(ess.min()):.0f}; expected at most "
        f"{MOST_R_HAT} and at least {LEAST_ESS}. Raise warmup_steps or thin in mcmc_parameters. "
        "If the posterior has several modes, use mcmc_method='slice'."
    )
