"""Figures for posteriors and their checks. Each function returns ``(figure, axes)``."""

from .calibration import coverage_plot, rank_plot, recovery_plot
from .pairs import pairplot
from .series import loss_plot, predictive_plot

__all__ = [
    "coverage_plot",
    "loss_plot",
    "pairplot",
    "predictive_plot",
    "rank_plot",
    "recovery_plot",
]
