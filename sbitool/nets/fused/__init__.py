"""The CPU engine: a whole network's forward or backward pass as one Numba kernel."""
