"""The trainers beside ``SNPE``, and every method by the name that ``infer`` takes."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .._messages import check_choice, warn
from .._tensors import Device
from ..estimators import (
    Estimator,
    FlowMatchingEstimator,
    LikelihoodEstimator,
    RatioEstimator,
    posterior_nn,
)
from ..estimators.nle import check_spec
from ..training import Rows
from ..training.fit import Loss
from .pairs import Origin
from .snpe import SNPE
from .trainer import Trainer

# At a flow's learning rate, these networks can stall before they find fine structure.
_GENTLE = {"learning_rate": 3e-3}


class _LikelihoodTrainer(Trainer):
    """What is learned here does not depend on how theta was drawn."""

    def __init__(self, prior: Any, estimator: Any, device: Device, show: bool) -> None:
        super().__init__(prior, estimator, device, show)
        if not self._has_prior:
            name = type(self).__name__
            raise ValueError(
                f"{name} needs a prior with a density, and got none. Pass it, as in {name}(prior), "
                "or use SNPE, which can do without."
            )

    def _objective(
        self, estimator: Estimator, split: tuple[Tensor, Tensor], atoms: int | None
    ) -> tuple[Loss, Rows, Rows]:
        if "dropped rows" in self._said:
            warn(
                f"Failed simulations bias {type(self).__name__} if they depend on theta: it cannot "
                "learn that they fail, and may put mass there. SNPE and infer have no such bias."
            )
        return super()._objective(estimator, split, atoms)


class NLE(_LikelihoodTrainer):
    """Learns the likelihood, and samples by MCMC. Pairs may come from any proposal.

    Args:
        prior: Required, because the posterior is its product with the likelihood.
        density_estimator: ``"nsf"``, ``"maf"``, ``"mdn"``, what ``posterior_nn`` returns, or a
            trained estimator to go on from. It can have no embedding and no missing entries.
        device: Where training runs and the posterior lives.
        show_progress_bars: Whether long work reports its progress on standard error.
    """

    estimator_type = LikelihoodEstimator
    # Many trials multiply any wiggle in the likelihood, so it is kept smoother than a posterior.
    defaults = {"weight_decay": 0.4}

    def __init__(
        self,
        prior: Any = None,
        density_estimator: Any = "nsf",
        device: Device = "cpu",
        show_progress_bars: bool = True,
    ) -> None:
        super().__init__(prior, density_estimator, device, show_progress_bars)
        check_spec(self._spec)


class NRE(_LikelihoodTrainer):
    """Learns the likelihood up to a factor in x, and samples by MCMC. Any proposal will do.

    Args:
        prior: Required, as for ``NLE``.
        classifier: ``"resnet"`` or ``"mlp"`` (the same residual network), what ``posterior_nn``
            returns, or a trained estimator. ``num_transforms`` counts the residual blocks.
        device: Where training runs and the posterior lives.
        show_progress_bars: Whether long work reports its progress on standard error.
    """

    estimator_type = RatioEstimator
    defaults = _GENTLE

    def __init__(
        self,
        prior: Any = None,
        classifier: Any = "resnet",
        device: Device = "cpu",
        show_progress_bars: bool = True,
    ) -> None:
        super().__init__(prior, _network("classifier", classifier), device, show_progress_bars)

    def _objective(
        self, estimator: Estimator, split: tuple[Tensor, Tensor], atoms: int | None
    ) -> tuple[Loss, Rows, Rows]:
        loss, training, validation = super()._objective(estimator, split, None)
        return partial(loss, atoms=atoms) if atoms else loss, training, validation


class FMPE(Trainer):
    """Learns the posterior by flow matching, from pairs of the prior or of a truncated prior.

    Args:
        prior: Optional. With it, no draw can leave its support.
        vf_estimator: As ``NRE``'s ``classifier``; here the network is the vector field.
        device: Where training runs and the posterior lives.
        show_progress_bars: Whether long work reports its progress on standard error.
    """

    estimator_type = FlowMatchingEstimator
    defaults = _GENTLE

    def __init__(
        self,
        prior: Any = None,
        vf_estimator: Any = "mlp",
        device: Device = "cpu",
        show_progress_bars: bool = True,
    ) -> None:
        super().__init__(prior, _network("vf_estimator", vf_estimator), device, show_progress_bars)

    def _origin(self, proposal: Any) -> Origin:
        origin = super()._origin(proposal)
        if origin == Origin.PROPOSAL:
            raise ValueError(
                "FMPE does not support pairs from a proposal: its loss cannot correct for one. "
                "Draw them from posterior.truncated_prior(), or use SNPE, NLE or NRE."
            )
        return origin


METHODS: dict[str, type[Trainer]] = {"npe": SNPE, "nle": NLE, "nre": NRE, "fmpe": FMPE}


def _network(argument: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    check_choice(argument, value, ("resnet", "mlp"))
    return posterior_nn()
