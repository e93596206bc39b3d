"""The posterior that users hold."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._messages import Progress, listed, warn
from .._random import seeded
from .._tensors import (
    Constant,
    Device,
    as_floats,
    as_shape,
    as_tensor,
    as_theta,
    resolve_device,
    to_device,
)
from ..estimators import Estimator
from ..files.tensor_file import checksum
from ..priors import BasePrior
from ..samplers import McmcSettings, warn_if_poor
from .conditioned import ConditionedTarget, read_fixed
from .direct import BLOCK, draw_directly, warn_if_collapsed
from .mcmc import run_chains
from .mode import find_mode
from .record import Record, row_hashes
from .target import Conditional, Target
from .truncated import TruncatedPrior

if TYPE_CHECKING:
    import pandas

Shape = int | Sequence[int]
QUANTILES = (0.025, 0.05, 0.5, 0.95, 0.975)


class Posterior(nn.Module):
    """The distribution of theta given an observation, with all its parts on one device.

    Wherever ``x`` is optional, it defaults to the observation given to ``set_default_x``.
    ``trials (t, *event)`` takes its place, for ``NLE`` and ``NRE``: independent observations that
    share one theta.

    Attributes:
        diagnostics: Of the last draw. MCMC gives ``"r_hat"`` and ``"ess"`` for each parameter;
            weighted draws give ``"ess"``, and with a likelihood also ``"log_evidence"``.
        history: The losses of each round of training.
    """

    is_proposal = True
    cached_map: Tensor | None

    def __init__(self, target: Target, mcmc: McmcSettings | None = None) -> None:
        super().__init__()
        self.target, self.mcmc = target, mcmc
        self.observed: Constant | None = None
        self.observed_dtype = torch.float32
        self.register_buffer("cached_map", None, persistent=False)
        self.diagnostics: dict[str, Any] = {}
        self.history: list[dict[str, Any]] = []
        self.record = Record()
        self.last_chains: Tensor | None = None
        self.requires_grad_(False).eval()

    def __repr__(self) -> str:
        how = "directly" if self.mcmc is None else f"by {self.mcmc.method}"
        return f"Posterior({', '.join(self.names)}; on {self.device}, sampled {how})"

    @property
    def estimator(self) -> Estimator:
        return self.target.estimator

    @property
    def prior(self) -> BasePrior:
        """The prior, on the posterior's device; an ``EmpiricalPrior`` if none was given."""
        return self.target.prior

    @property
    def names(self) -> list[str]:
        """The parameters' names."""
        return list(self.target.names or self.prior.names)

    @property
    def device(self) -> torch.device:
        """Where the posterior computes, and where its results are."""
        return self.estimator.device

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.estimator.encoder.shape

    @property
    def x_names(self) -> list[str] | None:
        return self.estimator.encoder.names

    def to(self, device: Device) -> Self:  # type: ignore[override]
        """Move the posterior, with its prior and default observation, and return it."""
        self.last_chains = None
        return super().to(resolve_device(device))

    @property
    def default_x(self) -> Tensor | None:
        """The default observation, ``(1, *event)``, or ``None``."""
        if self.observed is None:
            return None
        return to_device(self.observed.exact().to(self.observed_dtype, copy=True), self.device)

    def set_default_x(self, x: Any) -> Self:
        """Make ``x`` the observation of calls that give none, and return the posterior."""
        rows = self._observations(x, single=True)
        self.observed, self.observed_dtype = Constant(rows).to(self.device), rows.dtype
        self.cached_map = None
        return self

    def _observations(self, x: Any, single: bool) -> Tensor:
        rows = self.estimator.encoder.observations(x, single and self.estimator.gives_posterior)
        if single and len(rows) > 1:
            raise ValueError(
                f"x holds {len(rows)} observations of shape {self.x_shape}; expected one. If they "
                "share one theta, pass them as trials=. For a posterior each, use sample_batched, "
                "log_prob_batched or map_batched."
            )
        return rows

    def given(self, x: Any, single: bool = True, trials: Any = None) -> Conditional:
        if trials is not None:
            if self.estimator.gives_posterior:
                raise ValueError(
                    "trials= needs a likelihood, so SNPE and FMPE do not support it. Use NLE or "
                    "NRE, or simulate whole sets of trials and train with embedding_net='set'."
                )
            if x is not None:
                raise ValueError("Both x and trials were given; pass all observations as trials=.")
            x, single = trials, False
        if x is None and self.observed is None:
            raise ValueError("There is no observation. Pass x=..., or call set_default_x first.")
        if x is None and self.observed is not None:
            x = self.observed.exact().to(self.observed_dtype)
        rows = self._observations(x, single)
        self.estimator.encoder.warn_if_far(rows)
        return self.target.given(rows, trials is not None)

    def sample(
        self,
        sample_shape: Shape = (),
        x: Any = None,
        seed: int | None = None,
        *,
        trials: Any = None,
        show_progress_bars: bool = True,
    ) -> Tensor:
        """Draws for one observation, ``(*sample_shape, d)``, inside the prior's support."""
        given = self.given(x, trials=trials)
        return self._sample(sample_shape, given, seed, show_progress_bars).squeeze(-2)

    def sample_batched(
        self,
        sample_shape: Shape,
        x: Any,
        seed: int | None = None,
        *,
        show_progress_bars: bool = True,
    ) -> Tensor:
        """Draws for observations ``x (m, *event)``, as ``(*sample_shape, m, d)``."""
        return self._sample(sample_shape, self.given(x, single=False), seed, show_progress_bars)

    @torch.no_grad()
    def _sample(self, shape: Shape, given: Conditional, seed: int | None, show: bool) -> Tensor:
        size = as_shape(shape)
        with seeded(seed, self.device):
            u, diagnostics = self._draw(given, max(size.numel(), 1), show)
        self.diagnostics = {name: _plain(value) for name, value in diagnostics.items()}
        theta = self._constrain(u[:, : size.numel()])
        return theta.transpose(0, 1).reshape(*size, len(given), theta.shape[-1])

    def _draw(self, given: Conditional, count: int, show: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """``(m, count, d)`` draws of ``u``, and diagnostics that have a row per observation."""
        if self.mcmc is not None:
            chains, diagnostics = run_chains(given, count, self.mcmc, show)
            warn_if_poor(diagnostics, self.names)
            self.last_chains = self._constrain(chains[:, :, 0]) if len(given) == 1 else None
            return chains.flatten(0, 1)[:count].transpose(0, 1), diagnostics
        counts = [min(BLOCK, count - done) for done in range(0, count, BLOCK)]
        draws, reports = [], []
        with Progress("Sampling", len(given) * count, show) as progress:
            for part in given.split(max(1, BLOCK // max(count, 256))):
                blocks = []
                for size in counts:
                    blocks.append(draw_directly(part, size))
                    progress.advance(len(part) * size)
                draws.append(torch.cat([u for u, _ in blocks], 1))
                reports.append(blocks[0][1])
        diagnostics = {name: torch.cat([report[name] for report in reports]) for name in reports[0]}
        if diagnostics:
            warn_if_collapsed(diagnostics["ess"], count)
        return torch.cat(draws), diagnostics

    def _constrain(self, u: Tensor) -> Tensor:
        theta = self.target.bijection.constrain(u)
        # Weights keep draws inside, unless the estimator put none there.
        return self.prior.space.clip(theta) if self.target.leaks else theta

    def log_prob(self, theta: Any, x: Any = None, *, trials: Any = None) -> Tensor:
        """The log-density of ``theta (n, d)`` as ``(n,)``; ``-inf`` outside the support.

        It is normalised for ``SNPE`` and ``FMPE``. For a discrete parameter it is a mass.
        """
        values = as_tensor(theta, "theta", self.target.names)
        rows = as_theta(values.flatten(0, -2) if values.ndim > 2 else values, len(self.names))
        self._warn_of_fractions(rows)
        log_probs = self.given(x, trials=trials).log_prob(rows[None])[0]
        return log_probs.view(values.shape[:-1]) if values.ndim > 2 else log_probs

    def _warn_of_fractions(self, rows: Tensor) -> None:
        space = self.target.bijection
        if not any(space.discrete):
            return
        parts = zip(space.columns, space.parts, strict=True)
        whole = [column for columns, part in parts if part.jittered for column in columns]
        outside = rows.cpu()[~self.target.contains(rows).cpu()]
        odd = (outside != outside.round()).any(0)
        if names := [self.names[column] for column in whole if odd[column]]:
            warn(
                f"theta has a fraction for {listed(names)}, which as an integer or categorical "
                "parameter takes whole numbers only. Those rows have log_prob -inf."
            )

    def log_prob_batched(self, theta: Any, x: Any) -> Tensor:
        """The log-density of ``theta (n, m, d)`` given ``x (m, *event)``, as ``(n, m)``."""
        given, values = self.given(x, single=False), as_floats(as_tensor(theta, "theta"))
        expected = len(given), len(self.names)
        if values.ndim not in (2, 3) or values.shape[-2:] != expected:
            raise ValueError(
                f"theta has shape {tuple(values.shape)}; expected (n, {expected[0]}, "
                f"{expected[1]}) for {expected[0]} observations."
            )
        return given.log_prob(values.reshape(-1, *expected).transpose(0, 1)).T

    def map(self, x: Any = None, *, trials: Any = None) -> Tensor:
        """The most probable parameters, ``(d,)``."""
        if x is not None or trials is not None:
            return self._modes(self.given(x, trials=trials))[0]
        if self.cached_map is None:
            self.cached_map = Constant(self._modes(self.given(x))[0]).bits.to(self.device)
        return self.target.bijection.as_draws(self.cached_map.cpu().view(torch.float64))

    def map_batched(self, x: Any) -> Tensor:
        """The most probable parameters for each of ``x (m, *event)``, as ``(m, d)``."""
        return self._modes(self.given(x, single=False))

    @torch.no_grad()
    def _modes(self, given: Conditional) -> Tensor:
        with seeded(0, self.device):
            draws = self._draw(given, 1000, show=False)[0]
        parts = zip(given.split(64), draws.split(64), strict=True)
        return self._constrain(torch.cat([find_mode(part, u) for part, u in parts]))

    def summary(self, x: Any = None, *, trials: Any = None) -> pandas.DataFrame:
        """A table with a row per parameter: the mean, sd and quantiles of 10,000 draws."""
        import pandas

        draws = self.sample((10_000,), x, seed=0, trials=trials).cpu().double().numpy()
        columns = {"mean": draws.mean(0), "sd": draws.std(0, ddof=1)}
        columns |= {f"{100 * level:g}%": np.quantile(draws, level, axis=0) for level in QUANTILES}
        return pandas.DataFrame(columns, index=self.names)

    def condition(self, values: Mapping[str, Any]) -> Posterior:
        """The posterior of the other parameters, given values such as ``{"rate": 0.5}``.

        It samples by MCMC, keeps the default observation, and leaves this posterior as it is.
        """
        target, fixed = self.target, read_fixed(values, self.names)
        if isinstance(target, ConditionedTarget):
            fixed = target.fixed | fixed
            target = target.parent
        posterior = Posterior(ConditionedTarget(target, fixed), self.mcmc or McmcSettings())
        posterior.observed, posterior.history = copy.deepcopy((self.observed, self.history))
        posterior.observed_dtype = self.observed_dtype
        return posterior.to(self.device)

    def truncated_prior(self, quantile: float = 1e-4) -> TruncatedPrior:
        """The prior, cut to the region that holds all but ``quantile`` of this posterior.

        Use it as the next round's proposal. It needs a default observation.
        """
        if not 0 <= quantile < 1:
            raise ValueError(
                f"quantile is {quantile!r}; expected a number in [0, 1), such as 1e-4."
            )
        if isinstance(self.target, ConditionedTarget):
            raise ValueError(
                "A conditioned posterior does not support truncated_prior. Call it on the "
                "posterior of all the parameters."
            )
        if not self.prior.has_density:
            raise ValueError("truncated_prior needs a prior. Pass prior= to the trainer.")
        frozen = copy.deepcopy(self, {id(self.record): Record()})
        return TruncatedPrior(frozen, quantile)

    def to_arviz(self, x: Any = None) -> Any:
        """Draws in the form that ArviZ's functions take."""
        from .arviz_export import to_arviz

        return to_arviz(self, x)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which ``sbitool.load`` opens in this and later releases."""
        from .file import save

        save(self, path)

    @property
    def simulations(self) -> tuple[Tensor, Tensor] | None:
        """The ``(theta, x)`` that ``infer`` ran, failed rows included. They are not saved."""
        if self.record.simulations is None:
            return None
        theta, x = self.record.simulations
        return to_device(theta, self.device), to_device(x, self.device)

    @property
    def held_out(self) -> tuple[Tensor, Tensor] | None:
        return self.record.held_out

    @property
    def held_out_proposal(self) -> Any:
        return self.record.held_out_proposal

    def trained_on(self, theta: Any) -> Tensor:
        """Which rows of ``theta (n, d)`` training saw, as far as the posterior remembers."""
        rows, known = as_theta(theta, len(self.names)), self.record.training_hashes
        seen = np.isin(row_hashes(rows), [] if known is None else known)
        return torch.from_numpy(seen).to(self.device)

    def describe(self) -> dict[str, Any]:
        """How the posterior was made, as plain JSON."""
        return {
            "kind": "posterior",
            "method": self.estimator.kind,
            "estimator": self.estimator.spec.describe(),
            "sampler": "direct" if self.mcmc is None else self.mcmc.method,
            "rounds": len(self.history),
            "fingerprint": checksum(self.state_dict()),
        }


def _plain(rows: Tensor) -> Any:
    """A diagnostic with a row per observation, without that axis if there is only one."""
    if len(rows) > 1:
        return rows
    return rows[0] if rows.ndim > 1 else rows.item()
