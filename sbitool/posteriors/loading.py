"""``load``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from torch import nn

from .. import likelihoods as likelihoods  # which registers factors that files may name
from .._noise_text import Stated
from .._tensors import Device, resolve_device
from .._torch_settings import own_settings
from ..priors import BasePrior
from ..summaries.own import Function, checked
from .exact import Exact, LogLikelihood
from .file import read_posterior
from .posterior import Posterior
from .product import parts_of


@own_settings
def load(
    path: str | os.PathLike[str],
    device: Device = "cpu",
    *,
    embedding_net: nn.Module | Mapping[str, nn.Module] | None = None,
    prior: object = None,
    model: Callable[[int, int], nn.Module] | None = None,
    log_likelihood: LogLikelihood | None = None,
    noise: Stated | None = None,
    summaries: Mapping[str, Function] | None = None,
) -> Posterior:
    """Open a file written by ``posterior.save``. Nothing in it is imported or unpickled.

    Args:
        path: The file.
        device: Where the posterior will live, wherever it was trained.
        embedding_net: A new instance of your own embedding module, if you trained with one; by
            part, if with several.
        prior: Your own prior object, if it was of a class that sbitool does not know. Otherwise
            another prior, to which the posterior is reweighted.
        model: The builder of your own density, if you trained with one.
        log_likelihood: Your likelihood, if one corrected the posterior.
        noise: Your noise, if it was a function; by part, if x has parts.
        summaries: Your own summaries, by name. Only those that were used are needed.
    """
    device = resolve_device(device)
    own = {"embedding_net": embedding_net, "prior": prior, "model": model}
    own |= {"log_likelihood": log_likelihood, "noise": noise, "summaries": checked(summaries)}
    posterior = read_posterior(path, own, Posterior)
    if log_likelihood is not None and not parts_of(posterior, Exact):
        raise ValueError(
            f"No likelihood corrected the posterior in {path}, so there is none to hand back. "
            "Leave out log_likelihood=."
        )
    if noise is not None and posterior.estimator.spec.noise is None:
        raise ValueError(f"The posterior in {path} has no stated noise. Leave out noise=.")
    if prior is not None and not any(one.foreign for one in parts_of(posterior, BasePrior)):
        posterior = posterior.reweight(prior)
    return posterior.to(device)
