"""Networks that learn from ``(theta, x)`` pairs, and the descriptions that build them."""

from .base import Estimator, build_estimator
from .npe import PosteriorEstimator
from .spec import EstimatorSpec, posterior_nn

__all__ = ["Estimator", "EstimatorSpec", "PosteriorEstimator", "build_estimator", "posterior_nn"]
