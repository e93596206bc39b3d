"""The posterior file. ``docs/posteriors.md`` describes the format."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from .. import __version__
from .._messages import warn
from .._random import seeded
from .._tensors import Constant, Device, resolve_device
from ..estimators import build_estimator
from ..files.tensor_file import read_tensor_file, write_tensor_file
from ..priors import build_prior
from ..samplers import McmcSettings
from .conditioned import ConditionedTarget
from .failures import FailureModel
from .mixture import Mixture
from .posterior import Posterior
from .target import Blend, Target

VERSION = 1


def save(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    target, fixed = posterior.target, None
    if isinstance(target, ConditionedTarget):
        target, fixed = target.parent, target.fixed
    tensors = target.state_dict(prefix="target.")
    if posterior.observed is not None:
        tensors |= posterior.observed.state_dict(prefix="observed.")
    if target.log_likelihood is not None:
        warn(
            "A file cannot hold your log_likelihood, so the saved posterior samples without that "
            "correction. To restore it, pass its .estimator to build_posterior."
        )
    description = {
        "written_by": __version__,
        "estimator": target.estimator.describe(),
        "prior": target.prior.describe(),
        "old_prior": target.old_prior and target.old_prior.describe(),
        "proposal_components": target.proposals and len(target.proposals.weights),
        "failures": target.failures is not None,
        "mcmc": posterior.mcmc and asdict(posterior.mcmc),
        "observed_dtype": str(posterior.observed_dtype).removeprefix("torch."),
        "history": posterior.history,
        "fixed": fixed,
    }
    if blend := target.blend:
        description["blend"] = {"likelihood": blend.likelihood.describe(), "share": blend.share}
    write_tensor_file(path, "posterior", VERSION, description, tensors)


def load(
    path: str | os.PathLike[str],
    device: Device = "cpu",
    *,
    embedding_net: nn.Module | None = None,
    prior: Any = None,
) -> Posterior:
    """Open a file written by ``posterior.save``. Nothing in it is imported or unpickled.

    Args:
        path: The file.
        device: Where the posterior will live, wherever it was trained.
        embedding_net: A new instance of your own embedding module, if you trained with one.
        prior: Your own prior object, if it was of a class that sbitool does not know.
    """
    device = resolve_device(device)
    description, tensors = read_tensor_file(path, "posterior", VERSION)
    with seeded(0):
        estimator = build_estimator(description["estimator"], embedding_net)
        old, components = description["old_prior"], description["proposal_components"]
        target = Target(
            estimator,
            build_prior(description["prior"], prior),
            old and build_prior(old, prior),
            components and Mixture.blank(components, estimator.dim),
        )
        target.failures = FailureModel(estimator.dim) if description["failures"] else None
        if blend := description.get("blend"):
            target.blend = Blend(build_estimator(blend["likelihood"], None), blend["share"])
    posterior = Posterior(target, description["mcmc"] and McmcSettings(**description["mcmc"]))
    if "observed.bits" in tensors:
        posterior.observed = Constant(tensors["observed.single"])
        posterior.observed_dtype = getattr(torch, description["observed_dtype"])
    try:
        posterior.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {path} do not fit. If you passed embedding_net=, it must be built "
            f"as it was for training. {error}"
        ) from None
    target.compare_spaces()
    posterior.history = description["history"]
    fixed = description["fixed"]
    return (posterior.condition(fixed) if fixed else posterior).to(device)
