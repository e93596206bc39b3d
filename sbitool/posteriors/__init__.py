"""The posterior builder, and what it returns."""

from .builder import build_posterior
from .file import load
from .posterior import Posterior

__all__ = ["Posterior", "build_posterior", "load"]
