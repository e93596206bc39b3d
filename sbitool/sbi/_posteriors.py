"""sbi's posteriors."""

import copy
from typing import Any, NamedTuple, Self

import torch
from scipy.optimize import minimize
from torch import Tensor

from .. import samplers
from .._messages import check_choice
from .._random import Stream
from .._tensors import as_shape, as_tensor
from ..posteriors import Posterior, direct
from ._lacking import take
from ._potentials import BasePotential, EstimatorPotential

_MCMC = "method num_chains warmup_steps thin"


class Saved:
    def save(self, filename: Any) -> None:
        torch.save(self, filename)

    @staticmethod
    def load(filename: Any, map_location: Any = None) -> Any:
        """The file is a pickle, as in sbi, so load only your own."""
        return torch.load(filename, map_location, weights_only=False)


class Chains(NamedTuple):
    draws: Tensor  # (steps, chains, d), after the warm-up and the ``theta_transform``

    def get_samples(self, group_by_chain: bool = False) -> Tensor:
        return self.draws.transpose(0, 1) if group_by_chain else self.draws.flatten(0, 1)


class NeuralPosterior(Saved):
    """Draws with sbitool's posterior where the potential has one, and else with its sampler."""

    param_name = "theta"

    def __init__(
        self, potential_fn: Any, proposal: Any, theta_transform: Any = None, **more: Any
    ) -> None:
        self.potential_fn, self.proposal, self.options = potential_fn, proposal, take(more, _MCMC)
        self.theta_transform = theta_transform or torch.distributions.transforms.identity_transform
        self.default_x, self.prior = (getattr(potential_fn, key, None) for key in ("x_o", "prior"))

    @property
    def native(self) -> Posterior:
        ours = copy.copy(self.potential_fn.native)
        return ours if self.default_x is None else ours.set_default_x(self.default_x)

    def set_default_x(self, x: Any) -> Self:
        self.default_x = self._x(x)
        return self

    def _x(self, x: Any) -> Any:
        return self.default_x if x is None else torch.atleast_2d(as_tensor(x, "x").float())

    def log_prob(
        self, theta: Any, x: Any = None, track_gradients: bool = False, **more: Any
    ) -> Any:
        take(more)
        function, theta = self.potential_fn, torch.atleast_2d(as_tensor(theta, "theta"))
        with torch.set_grad_enabled(track_gradients):
            if isinstance(function, BasePotential):
                return function.bind(self._x(x))(theta, track_gradients)  # type: ignore[operator]
            return function(theta, self._x(x))

    potential = log_prob

    def log_prob_batched(
        self, theta: Any, x: Any, track_gradients: bool = False, **more: Any
    ) -> Any:
        with torch.set_grad_enabled(track_gradients):
            return self.potential_fn.native.log_prob_batched(theta, x, **take(more))

    def _engine(self, options: dict[str, Any]) -> tuple[Posterior | None, samplers.McmcSettings]:
        chosen = self.options | take(options, _MCMC)
        method = chosen.pop("method", "slice").removesuffix("_pymc")
        settings = samplers.McmcSettings.from_user(method, chosen)
        ours = copy.copy(getattr(self.potential_fn, "native", None))
        if ours is not None and (ours.mcmc or isinstance(self, MCMCPosterior)):
            ours.mcmc = settings
        return ours, settings

    def sample(self, sample_shape: Any = (), x: Any = None, **options: Any) -> Any:
        shape, x, (ours, mcmc) = as_shape(sample_shape), self._x(x), self._engine(options)
        if ours is not None:
            show = options.get("show_progress_bars", True)
            draws = ours.sample(shape, **self.potential_fn.observed(x), show_progress_bars=show)
            if ours.last_chains is not None:
                self.posterior_sampler = Chains(self.theta_transform(ours.last_chains))
            return draws

        def log_density(u: Tensor) -> Tensor:
            stretch = back.log_abs_det_jacobian(u, back(u)).reshape(len(u), -1).sum(1)
            return self.log_prob(back(u), x, torch.is_grad_enabled()) + stretch

        back, theta = self.theta_transform.inv, self.proposal.sample((10_000,))
        weights = self.log_prob(theta, x).double().nan_to_num(-torch.inf).softmax(0) + 1e-300
        starts = self.theta_transform(theta[weights.multinomial(mcmc.num_chains)])
        steps = {name: value for name, value in vars(mcmc).items() if name != "num_chains"}
        chains = samplers.run_mcmc(log_density, starts, shape.numel(), **steps)
        self.posterior_sampler, names = Chains(chains), [*map(str, range(len(starts.T)))]
        samplers.warn_if_poor(samplers.convergence(chains[:, :, None]), names)
        return back(chains.flatten(0, 1)[: shape.numel()]).reshape(*shape, -1)

    def sample_batched(self, sample_shape: Any, x: Any, **options: Any) -> Tensor:
        if isinstance(self, DirectPosterior | MCMCPosterior) and (ours := self._engine(options)[0]):
            show = options.get("show_progress_bars", True)
            return ours.sample_batched(sample_shape, x, show_progress_bars=show)
        return torch.stack([self.sample(sample_shape, row[None], **options) for row in x], -2)

    def map(self, x: Any = None, **options: Any) -> Tensor:
        if (ours := self._engine(options)[0]) is not None:
            return ours.map(**self.potential_fn.observed(self._x(x)))[None]
        draws = self.sample((1000,), x)
        start = draws[self.log_prob(draws, x).argmax()]
        depth = lambda row: -float(self.log_prob(start.new_tensor(row), x))  # noqa: E731
        return start.new_tensor(minimize(depth, start.cpu(), method="Nelder-Mead").x)[None]


class MCMCPosterior(NeuralPosterior): ...


class DirectPosterior(NeuralPosterior):
    def __init__(self, posterior_estimator: Any, prior: Any, **options: Any) -> None:
        super().__init__(EstimatorPotential(posterior_estimator, prior), prior, **options)
        self.posterior_estimator = self.potential_fn.native.estimator


class ImportanceSamplingPosterior(NeuralPosterior):
    def sample(self, sample_shape: Any = (), x: Any = None, **options: Any) -> Any:
        def propose(count: int) -> tuple[Tensor, Tensor]:
            theta = self.proposal.sample((count,), **at)
            log_weights = self.log_prob(theta, x) - self.proposal.log_prob(theta, **at)
            return theta[None], log_weights[None]

        at = {"x": self._x(x)} if getattr(self.proposal, "default_x", 0) is None else {}
        method = (self.options | take(options, "method")).get("method", "sir")
        count = (shape := as_shape(sample_shape)).numel()
        if check_choice("method", method, ("sir", "importance")) == "importance":
            return tuple(part[0] for part in propose(count))
        theta, sizes, _ = direct.resample(propose(4 * count + 1024), propose, count, Stream())
        direct.warn_if_collapsed(sizes, count)
        return theta.reshape(*shape, -1)

    def _engine(self, options: dict[str, Any]) -> Any:
        return getattr(self.potential_fn, "native", None), take(options)


class EnsemblePosterior(NeuralPosterior):
    def __init__(self, posteriors: list[Any], weights: Any = None, **options: Any) -> None:
        super().__init__(None, None, **options)
        shares = torch.ones(len(posteriors)) if weights is None else as_tensor(weights, "weights")
        self.posteriors, self.weights = posteriors, (shares / shares.sum()).cpu().float()

    def log_prob(self, theta: Any, x: Any = None, individually: bool = False, **more: Any) -> Any:  # type: ignore[override]
        each = torch.stack([one.log_prob(theta, self._x(x), **more) for one in self.posteriors])
        mixed = (each + self.weights.log().to(each)[:, None]).logsumexp(0)
        return (self.weights, each) if individually else mixed

    potential = log_prob  # type: ignore[assignment]

    def sample(self, sample_shape: Any = (), x: Any = None, **options: Any) -> Any:
        count = (shape := as_shape(sample_shape)).numel()
        each = torch.stack([one.sample((count,), self._x(x), **options) for one in self.posteriors])
        return each[self.weights.multinomial(count, True), torch.arange(count)].reshape(*shape, -1)
