"""Posteriors as products of factors, and the ways to draw from them."""

from .loading import load
from .nearby import Nearby
from .posterior import Posterior

__all__ = ["Nearby", "Posterior", "load"]
