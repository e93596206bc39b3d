"""Candidates that read a long x as a few columns, and the choice among them."""

from . import entrywise, peaks, periodogram, regression, spectra, tones, values  # noqa: F401  (they register)
from .entrants import candidates
from .own import SummaryError, try_summaries
from .summary import Focus, Pairs, Summary, register_summary

__all__ = [
    "Focus",
    "Pairs",
    "Summary",
    "SummaryError",
    "candidates",
    "register_summary",
    "try_summaries",
]
