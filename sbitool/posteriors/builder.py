"""From an estimator to a posterior. Every part is copied, and moved to one device, here."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._messages import check_choice, listed
from ..estimators import Estimator
from ..priors import BasePrior, EmpiricalPrior, as_prior
from ..samplers import McmcSettings
from .posterior import Posterior
from .target import LogLikelihood, Target, same_state


def build_posterior(
    estimator: Estimator,
    device: torch.device,
    prior: BasePrior | None,
    new_prior: BasePrior | None = None,
    sample_with: str | None = None,
    mcmc_method: str = "slice",
    mcmc_parameters: dict[str, Any] | None = None,
    log_likelihood: LogLikelihood | None = None,
) -> Posterior:
    """``prior`` is where the pairs came from, and ``new_prior`` the one to reweight to."""
    direct = estimator.gives_posterior
    default = "importance" if log_likelihood is not None else "direct" if direct else "mcmc"
    choices = ("direct", "mcmc", "importance")
    sample_with = check_choice("sample_with", sample_with or default, choices)
    mcmc = McmcSettings.from_user(mcmc_method, mcmc_parameters)
    if not direct and sample_with != "mcmc":
        raise ValueError(
            f"sample_with={sample_with!r} needs an estimator of the posterior (SNPE or FMPE). "
            "With this method, use sample_with='mcmc'."
        )
    has_steps = any(part.jittered for part in estimator.bijection.parts)
    if not direct and mcmc.method != "slice" and has_steps:
        raise ValueError(
            f"mcmc_method={mcmc_method!r} follows gradients, and a likelihood has none along an "
            "integer or categorical parameter. Use mcmc_method='slice'."
        )
    if (sample_with == "importance") != callable(log_likelihood):
        raise ValueError(
            "sample_with='importance' and log_likelihood= go together: the second is a function "
            "of theta (n, d) and one observation x, and returns (n,)."
        )

    estimator = copy.deepcopy(estimator)
    if prior is None:
        examples = estimator.bijection.constrain_unrounded(estimator.examples)
        prior = EmpiricalPrior(examples)
    for one in filter(None, (prior, new_prior)):
        check_parameters(estimator, one)
    if not prior.has_density and (log_likelihood is not None or not direct):
        raise ValueError("This kind of sampling needs the prior's density. Pass prior=.")
    old_prior = None
    if new_prior is not None and (new_prior.foreign or not same_state(prior, new_prior)):
        _check_reach(estimator, prior, new_prior)
        old_prior, prior = (as_prior(prior, "cpu") if direct else None), new_prior
    target = Target(estimator, copy.deepcopy(prior), old_prior, log_likelihood=log_likelihood)
    return Posterior(target, mcmc if sample_with == "mcmc" else None).to(device)


def check_parameters(estimator: Estimator, prior: BasePrior) -> None:
    renamed = estimator.names and prior.named and estimator.names != prior.names
    if prior.dim != estimator.dim or renamed:
        raise ValueError(
            f"The prior has {prior.dim} parameters ({listed(prior.names)}); expected the "
            f"estimator's {listed(estimator.names or [estimator.dim])}, in that order."
        )
    pairs = zip(prior.names, prior.space.discrete, estimator.bijection.discrete, strict=True)
    if prior.has_density and (odd := [name for name, ours, its in pairs if ours != its]):
        raise ValueError(
            f"The prior and the estimator disagree on whether {listed(odd)} is discrete. Give "
            "this prior to the trainer, as in SNPE(prior), and train again."
        )


def _check_reach(estimator: Estimator, old: BasePrior, new: BasePrior) -> None:
    """Weights can move mass only among the places where simulations were run."""
    if not new.has_density:
        raise ValueError("An EmpiricalPrior has no density to reweight to. Pass a true prior.")
    theta = new.sample((20_000,), seed=0)
    outside = ~old.contains(theta)
    remote = estimator.bijection.unconstrain(theta)[0].abs().amax(1).cpu() > 4.5
    usual = estimator.bijection.unconstrain(old.sample((20_000,), seed=0))[0].abs().amax(1) > 4.5
    excess = float(remote.float().mean()) - float(usual.float().mean())
    if outside.any() or excess > 0.01:
        share = max(float(outside.float().mean()), excess)
        raise ValueError(
            f"The new prior reaches beyond the one that the pairs came from: {share:.1%} of its "
            "mass lies where nothing was simulated. Narrow it, or simulate from it and train again."
        )
