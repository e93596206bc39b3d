"""Benchmarks: each module prints its figures beside their targets."""
