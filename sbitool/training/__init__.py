"""One training loop, for every method and for the classifiers in the diagnostics."""

from .fit import FitState, fit
from .rows import Rows, TensorRows
from .settings import FitSettings

__all__ = ["FitSettings", "FitState", "Rows", "TensorRows", "fit"]
