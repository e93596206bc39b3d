"""Splines, layers, scaling and embeddings."""

from .network import ResidualMLP

__all__ = ["ResidualMLP"]
