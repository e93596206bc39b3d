"""Which rows make a call, and what happens when one fails. The same on every engine."""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np

from .seeding import CallSeed, Generators
from .simulator import Failure, Simulator

# (first row, rows per call). Small calls save and spread a short run of a slow simulator, and
# large ones keep a vectorised one fast. A longer run starts with the same calls as a shorter one.
DEFAULT_BATCHES = ((0, 10), (100, 50), (500, 100), (1000, 500), (5000, 1000))
BATCHED_ADVICE = "If it takes one row of theta at a time, use Simulator(function, batched=False)."
_PARTS_OF_A_FAILED_CALL = 10
_LONGEST_REASON = 2000


class Call(NamedTuple):
    """The rows ``theta`` from row ``start`` on, to be handed over on ``device``."""

    start: int
    theta: np.ndarray
    device: str = "cpu"

    @property
    def rows(self) -> int:
        return len(self.theta) if self.theta.ndim == 2 else 1


class Outcome(NamedTuple):
    """The output of some rows, or else why they failed, as ``"cause: details"``."""

    start: int
    rows: int
    x: np.ndarray | None
    reason: str = ""
    traceback: str = ""


class Engine(Protocol):
    """Somewhere to run calls."""

    def attempt(self, call: Call) -> Outcome:
        """Make one call, once, and return its output unchecked."""

    def run(self, calls: Iterable[Call], deliver: Callable[[Outcome], None]) -> None:
        """Settle the calls, and deliver their outcomes in any order, from any thread."""


class Runner:
    """The engine that calls the simulator in this process."""

    def __init__(self, simulator: Simulator, seed: int) -> None:
        self.simulator, self.seed = simulator, seed
        self.generators = Generators(simulator.function) if simulator.needs_torch else None

    def restored(self) -> AbstractContextManager[None]:
        return self.generators.restored() if self.generators else nullcontext()

    def attempt(self, call: Call, reseed: bool = True) -> Outcome:
        start, theta, device = call
        device = device if device == "cpu" else _present(device)
        seed = CallSeed(self.seed, start, call.rows)
        if self.generators and reseed:
            self.generators.reseed(seed, device)
        try:
            x = self.simulator.call(theta if self.simulator.batched else theta[0], seed, device)
        except Failure as failure:
            return Outcome(start, seed.rows, None, str(failure))
        except (Exception, SystemExit) as error:
            reason = f"raised {type(error).__name__}: {str(error)[:_LONGEST_REASON]}"
            return Outcome(start, seed.rows, None, reason, traceback.format_exc(limit=-8))
        return Outcome(start, seed.rows, x)

    def used_generators(self, call: Call) -> bool:
        """Whether ``call``, just made, drew from anything but its own ``rng``."""
        assert self.generators is not None
        after = self.generators.fingerprint()
        self.generators.reseed(CallSeed(self.seed, call.start, call.rows), "cpu")
        return call.device != "cpu" or after != self.generators.fingerprint()

    def run(self, calls: Iterable[Call], deliver: Callable[[Outcome], None]) -> None:
        for call in calls:
            for outcome in settle(self.simulator, self.attempt, call):
                deliver(outcome)


@functools.cache
def _present(device: str) -> str:
    """``device``, or the CPU on a worker that lacks it."""
    from .._tensors import resolve_device

    try:
        return str(resolve_device(device))
    except ValueError:
        return "cpu"


def spans(batches: Sequence[Sequence[int]], ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The ``(start, stop)`` rows of each call, for a run that was grown to each of ``ends``."""
    start = 0
    for end in ends:
        for (first, size), (limit, _) in itertools.pairwise([*batches, (end, 0)]):
            while start < min(limit, end):
                stop = min(start + size - (start - first) % size, end)
                yield start, stop
                start = stop


def settle(
    simulator: Simulator, attempt: Callable[[Call], Outcome], call: Call, whole: bool = True
) -> Iterator[Outcome]:
    """Outcomes for every row of ``call``. A failed batch is split until single rows fail."""
    for _ in range(simulator.retries + 1):
        outcome = attempt(call)
        if outcome.x is not None:
            break
    start, rows, given = outcome[:3]
    if given is not None:
        squeezed = rows == 1 and given.shape[:1] != (1,)
        x = given[None] if squeezed or not simulator.batched else given
        if x.shape[:1] == (rows,) and x.size:
            yield Outcome(start, rows, x if x.ndim > 1 else x[:, None])
            return
        if whole and start == 0 and rows > 1 and x.size:
            raise ValueError(f"The simulator {mismatch(call, x)}. {BATCHED_ADVICE}")
        outcome = Outcome(start, rows, None, f"wrong shape: it {mismatch(call, given)}")
    if rows == 1:
        yield outcome
        return
    size = -(-rows // _PARTS_OF_A_FAILED_CALL)
    for first in range(0, rows, size):
        part = Call(start + first, call.theta[first : first + size], call.device)
        yield from settle(simulator, attempt, part, whole=False)


def mismatch(call: Call, x: np.ndarray) -> str:
    return (
        f"returned shape {x.shape} for theta of shape {call.theta.shape}; "
        "expected one row of numbers for each row of theta"
    )
