"""Posteriors as products of factors, and the ways to draw from them."""

from . import adapted as adapted  # which registers a factor that files may name
from .loading import load
from .nearby import Nearby
from .posterior import Posterior
from .vetoed import Vetoed

__all__ = ["Nearby", "Posterior", "Vetoed", "load"]
