"""Seeds that decide a result and leave the global generators as they were.

Our own draws come from an explicit ``Stream``. Code that may be the user's (a simulator, a module,
a prior) reads the global generators, and runs inside ``seeded``.
"""

from __future__ import annotations

import random
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._messages import check_count

Generator = torch.Generator | np.random.RandomState | random.Random | np.random.Generator
GLOBALS: list[Generator] = [torch.default_generator, np.random.mtrand._rand, random._inst]  # type: ignore[attr-defined]
_CPU = torch.device("cpu")
# Held by whichever thread has put a seed of its own into the global generators.
GLOBAL_GENERATORS = threading.RLock()


def draw_seed() -> int:
    """A fresh seed from torch's global generator, so that ``torch.manual_seed`` decides it."""
    if not GLOBAL_GENERATORS.acquire(blocking=False):
        # A draw would now disturb another thread's seed, and waiting for it could deadlock.
        return secrets.randbits(62)
    try:
        return int(torch.randint(2**62, (), device=_CPU))
    finally:
        GLOBAL_GENERATORS.release()


class Stream:
    """The random numbers of one call, on any device. Without a seed it takes ``draw_seed``'s."""

    def __init__(self, seed: int | None = None) -> None:
        seed = draw_seed() if seed is None else check_count("seed", seed, least=0)
        self.numpy = np.random.default_rng(seed)
        self._generators: dict[torch.device, torch.Generator] = {}

    def seed(self) -> int:
        """The seed of an independent stream. This is the one way in which seeds are split."""
        return int(self.numpy.integers(2**62))

    def generator(self, device: torch.device = _CPU) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed())
        return self._generators[device]

    def normal(self, *shape: int, device: torch.device = _CPU) -> Tensor:
        generator = self.generator(device)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)

    def uniform(self, *shape: int, device: torch.device = _CPU) -> Tensor:
        generator = self.generator(device)
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=device)

    def permutation(self, count: int, device: torch.device = _CPU) -> Tensor:
        return torch.randperm(count, generator=self.generator(device), device=device)


@contextmanager
def seeded(seed: int | None, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch (on the host and on ``device``), NumPy and Python, and restore them after.

    Threads take turns. With ``None``, the seed is ``draw_seed``'s.
    """
    seed = draw_seed() if seed is None else check_count("seed", seed, least=0)
    words = np.random.SeedSequence(seed).generate_state(4).tolist()
    with borrowed(GLOBALS), device_seeded(words[0], str(device)):
        for generator, word in zip(GLOBALS, words[1:], strict=True):
            reseed(generator, word)
        yield


@contextmanager
def borrowed(generators: Sequence[Generator]) -> Iterator[None]:
    """Take a turn with the generators, and put them back after."""
    with GLOBAL_GENERATORS:
        states = list(map(state_of, generators))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = state
                elif isinstance(generator, random.Random):
                    generator.setstate(state)
                else:
                    generator.set_state(state)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def reseed(generator: Generator, word: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(word).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(word)
    else:
        generator.manual_seed(word)


@contextmanager
def device_seeded(word: int, device: str) -> Iterator[None]:
    """Seed the global generator of a device other than the host, and put it back after."""
    kind = device.partition(":")[0]
    backend = None if kind == "cpu" else getattr(torch, kind, None)
    if not backend or not backend.is_available():  # a worker may lack the caller's device
        yield
    elif not getattr(backend, "is_initialized", lambda: True)():
        backend.manual_seed_all(word)  # this is put off, so no worker takes a GPU it never uses
        yield
    else:
        where = torch.device(device)
        before = backend.get_rng_state(where)
        try:
            backend.set_rng_state(torch.Generator(where).manual_seed(word).get_state(), where)
            yield
        finally:
            backend.set_rng_state(before, where)
