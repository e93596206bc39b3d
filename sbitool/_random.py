"""Seeds that decide a result and leave the global generators as they were."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ._messages import check_count

_CPU = torch.device("cpu")


def draw_seed() -> int:
    """A fresh seed from torch's global generator, so that ``torch.manual_seed`` decides it."""
    return int(torch.randint(2**62, ()))


@contextmanager
def seeded(seed: int | None, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch (on the host and on ``device``), NumPy and Python, and restore them after.

    With ``None`` the block draws from the global generators as they are.
    """
    if seed is None:
        yield
        return
    words = np.random.SeedSequence(check_count("seed", seed, least=0)).generate_state(4).tolist()
    backend = None if device.type == "cpu" else torch.get_device_module(device.type)
    device_state = backend.get_rng_state(device) if backend else None
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        if backend:
            stream = torch.Generator(device).manual_seed(words[0])
            backend.set_rng_state(stream.get_state(), device)
        torch.default_generator.manual_seed(words[1])
        np.random.seed(words[2])
        random.seed(words[3])
        yield
    finally:
        if backend:
            backend.set_rng_state(device_state, device)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
