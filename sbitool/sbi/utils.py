"""``sbi.utils``: priors, simulators and metrics."""

from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor
from torch import distributions as td

from .. import diagnostics, priors
from .._random import Stream, seeded
from .._tensors import as_shape, as_tensor
from ..posteriors.failures import fit_failures
from ._lacking import take

TRAINING = """training_batch_size learning_rate validation_fraction stop_after_epochs
    max_num_epochs clip_max_norm"""
Shape, atleast_2d = torch.Size | tuple[int, ...], torch.atleast_2d


def native(value: Any) -> Any:
    """sbitool's own object, where ``value`` wraps one."""
    return getattr(value, "native", value)


class BoxUniform(td.Independent):
    def __init__(
        self, low: Any, high: Any, reinterpreted_batch_ndims: int = 1, device: Any = None
    ) -> None:
        box = priors.BoxUniform(low, high, device)
        self.low, self.high, self.device = box.low, box.high, str(box.device)
        super().__init__(td.Uniform(box.low, box.high, False), reinterpreted_batch_ndims, False)


class MultipleIndependent(td.Distribution):
    arg_constraints = {}
    mean = property(lambda self: self.native.mean)
    variance = property(lambda self: self.native.variance)
    support = property(lambda self: self.native.support)

    def __init__(self, dists: list[Any], **options: Any) -> None:
        self.native: Any = priors.Prior(list(map(native, dists)), **take(options, "device"))
        self.dists = dists
        super().__init__(event_shape=self.native.event_shape, validate_args=False)

    def sample(self, sample_shape: Any = (), **options: Any) -> Tensor:
        return self.native.sample(sample_shape, **take(options))

    def log_prob(self, value: Any) -> Tensor:
        return self.native.log_prob(value)


def get_density_thresholder(dist: Any, quantile: float = 1e-4, **options: Any) -> Any:
    return SimpleNamespace(native=native(dist).truncated_prior(quantile, **take(options)))


class RestrictedPrior(MultipleIndependent):
    """The prior where ``accept_reject_fn`` holds: a density's threshold, or any other function."""

    def __init__(
        self, prior: Any, accept_reject_fn: Any, posterior: Any = None, **options: Any
    ) -> None:
        super().__init__([prior], **options)
        self.native = getattr(accept_reject_fn, "native", self.native)
        self._accepts = None if hasattr(accept_reject_fn, "native") else accept_reject_fn

    def sample(self, sample_shape: Any = (), **options: Any) -> Tensor:
        if self._accepts is None:
            return super().sample(sample_shape, **options)
        shape, kept = as_shape(sample_shape), list[Tensor]()
        while not kept or sum(map(len, kept)) < shape.numel():
            theta = super().sample((100_000,), **options)
            kept.append(theta[self._accepts(theta).bool()])
            if len(kept) == 10 and not any(map(len, kept)):
                raise ValueError("accept_reject_fn accepts none of 1,000,000 draws of the prior.")
        return torch.cat(kept)[: shape.numel()].reshape(*shape, -1)

    def log_prob(self, value: Any) -> Tensor:
        if self._accepts is None:
            return super().log_prob(value)
        share = self._accepts(self.native.sample((100_000,), seed=0)).float().mean()
        return super().log_prob(value) + (self._accepts(value) / share).log()


class RestrictionEstimator:
    """Where simulations work, by the classifier that ``sbitool.infer`` trains."""

    def __init__(self, prior: Any, decision_criterion: Any = "nan", **options: Any) -> None:
        take(options, "model")
        self._prior, self._unbounded = prior, mcmc_transform(prior)
        self._criterion, self._rounds = decision_criterion, list[tuple[Tensor, ...]]()

    def append_simulations(self, theta: Tensor, x: Tensor) -> Self:
        valid = self._criterion(x) if callable(self._criterion) else x.flatten(1).isfinite().all(1)
        self._rounds.append((theta, x, valid.long()))
        return self

    def get_simulations(self, starting_round: int = 0) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self._rounds[starting_round:], strict=True)))

    def train(self, **options: Any) -> Any:
        """``None`` where failing does not clearly depend on theta; then nothing is cut away."""
        take(options, TRAINING)
        theta, _, valid = self.get_simulations()
        order = torch.randperm(len(theta))
        u, worked = self._unbounded(theta[order]).cpu(), valid.bool().cpu()[order]
        self._classifier, self._worked = fit_failures(u, worked), u[worked]
        return self._classifier

    def restrict_prior(self, classifier: Any = None, **options: Any) -> Any:
        lost = take(options, "allowed_false_negatives").get("allowed_false_negatives", 0.0)
        if (classifier := classifier or self._classifier) is None:
            return self._prior
        least = classifier(self._worked).quantile(lost)
        return RestrictedPrior(self._prior, lambda t: classifier(self._unbounded(t).cpu()) >= least)


def to_pyro_distribution(estimator: Any, condition: Tensor) -> Any:
    from ..posteriors.pyro_likelihood import Likelihood

    if estimator.prior_power:
        raise ValueError("to_pyro_distribution needs the estimator of NLE or NRE.")
    return Likelihood(estimator, condition, None)


def process_prior(prior: Any, custom_prior_wrapper_kwargs: Any = None) -> tuple[Any, int, bool]:
    """The bounds in ``custom_prior_wrapper_kwargs`` are not needed: sbitool finds them."""
    numpy = hasattr(prior, "sample") and isinstance(prior.sample((2,)), np.ndarray)
    if not (isinstance(prior, td.Distribution) and prior.event_shape and not prior.batch_shape):
        prior = MultipleIndependent(list(prior) if isinstance(prior, list | tuple) else [prior])
    return prior, prior.event_shape.numel(), numpy


def mcmc_transform(prior: Any, **options: Any) -> td.Transform:
    return priors.mcmc_transform(native(prior), **take(options, "device"))


def process_simulator(user_simulator: Any, prior: Any, is_numpy_simulator: bool) -> Any:
    def call(theta: Any) -> Tensor:
        given = as_tensor(theta, "theta")
        return as_tensor(user_simulator(given.cpu().numpy() if is_numpy_simulator else given), "x")

    try:
        check_sbi_inputs(call, prior)
    except Exception:  # a function of one row may fail on a batch in any way
        return lambda theta: torch.stack([call(row) for row in theta]).float()
    return lambda theta: call(theta).float()


def check_sbi_inputs(simulator: Any, prior: Any) -> None:
    for count in 2, 3:  # one size could be the length of a single result
        if (shape := tuple(simulator(prior.sample((count,))).shape))[:1] != (count,):
            raise ValueError(f"The simulator made {shape} of {count} rows; expected a row of each.")


def simulate_from_theta(simulator: Any, theta: Any, num_workers: int = 1, **options: Any) -> Any:
    def call(batch: Any, seed: int) -> list[Any]:
        with seeded(seed):
            return list(simulator(batch)) if batched else [simulator(batch[0])]

    batched = options.pop("simulator_is_batched", False)
    size = options.pop("simulation_batch_size", 1)
    size, stream = (size or len(theta)) if batched else 1, Stream(**take(options, "seed"))
    calls = (delayed(call)(theta[i : i + size], stream.seed()) for i in range(0, len(theta), size))
    rows = [row for made in Parallel(num_workers)(calls) for row in made]
    if not isinstance(rows[0], Tensor | np.ndarray | float) or len(set(map(np.shape, rows))) > 1:
        return rows
    return torch.stack(rows) if isinstance(rows[0], Tensor) else np.stack(rows)


def simulate_for_sbi(
    simulator: Any, proposal: Any, num_simulations: int, num_workers: int = 1, **options: Any
) -> tuple[Tensor, Tensor]:
    with seeded(options.get("seed")):
        theta = as_tensor(proposal.sample((num_simulations,)), "theta")
    options = {"simulator_is_batched": True, "num_workers": num_workers} | options
    return theta, as_tensor(simulate_from_theta(simulator, theta, **options), "x").float()


def TensorBoardTracker(summary_writer: Any) -> Any:
    add_text, add_scalar = summary_writer.add_text, summary_writer.add_scalar
    return SimpleNamespace(log_metric=add_scalar, log_params=lambda p: add_text("params", str(p)))


def c2st(X: Any, Y: Any, seed: int = 1, **options: Any) -> Tensor:
    return diagnostics.c2st(X, Y, seed=seed, **take(options))
