"""Which rows make a call, and what happens when one fails. The same on every engine."""

from __future__ import annotations

import functools
import itertools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple, Protocol

import numpy as np

from .._parts import as_given
from .simulator import CallSeed, Failure, Parts, Simulator

Shapes = dict[str, tuple[int, ...]]
Batches = Sequence[Sequence[int]]

# (first row, rows per call). Small calls save and spread a short run of a slow simulator, and
# large ones keep a vectorised one fast. A longer run starts with the same calls as a shorter one.
DEFAULT_BATCHES = ((0, 10), (100, 50), (500, 100), (1000, 500), (5000, 1000))
BATCHED_ADVICE = "If it takes one row of theta at a time, use Simulator(function, batched=False)."
_PARTS_OF_A_FAILED_CALL = 10
_LONGEST_REASON = 2000
# Putting the global generators back takes 0.2 ms, so quick calls share one turn with them.
_SECONDS_PER_TURN = 0.02


class Call(NamedTuple):
    """The rows ``theta`` and ``context`` from row ``start`` on, to be handed over on ``device``.

    A function that gets them on the host may still draw on the run's device, ``seeded_on``.
    """

    start: int
    theta: np.ndarray
    context: Parts
    device: str = "cpu"
    seeded_on: str = "cpu"

    @property
    def rows(self) -> int:
        return len(self.theta) if self.theta.ndim == 2 else 1

    def pick(self, rows: slice | Literal[0] | list[int]) -> Call:
        """A slice of its rows; or its first row, alone (``0``) or repeated (``[0, 0]``)."""
        first = rows.start if isinstance(rows, slice) else 0
        context = {name: part[rows] for name, part in self.context.items()}
        return Call(self.start + first, self.theta[rows], context, self.device, self.seeded_on)


class Outcome(NamedTuple):
    """The output of some rows, or else why they failed, as ``"cause: details"``."""

    start: int
    rows: int
    x: Parts | None
    reason: str = ""
    traceback: str = ""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.rows)

    @property
    def shapes(self) -> Shapes:
        """The shape of one row of each part; none for a failure."""
        return {name: part.shape[1:] for name, part in (self.x or {}).items()}

    def pick(self, rows: slice) -> Outcome:
        """Some of its rows, by their numbers in the run."""
        place = slice(rows.start - self.start, rows.stop - self.start)
        x = self.x and {name: part[place] for name, part in self.x.items()}
        return self._replace(start=rows.start, rows=rows.stop - rows.start, x=x)


class Schedule(NamedTuple):
    """What decides a run's pairs. ``whole`` has every row, and the run grew to each of ``ends``."""

    seed: int
    whole: Call
    batches: Batches
    ends: Sequence[int]

    def spans(self) -> Iterator[tuple[int, int]]:
        """The ``(start, stop)`` rows of each call."""
        start = 0
        for end in self.ends:
            for (first, size), (limit, _) in itertools.pairwise([*self.batches, (end, 0)]):
                while start < min(limit, end):
                    stop = min(start + size - (start - first) % size, end)
                    yield start, stop
                    start = stop


class Outage(Exception):
    """From ``deliver``: begin no further call, but deliver those that are under way."""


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
        self.generators = None
        if not simulator.is_program:
            from .seeding import Generators

            self.generators = Generators(simulator.function)

    def borrowed(self) -> AbstractContextManager[None]:
        return self.generators.borrowed() if self.generators else nullcontext()

    def attempt(self, call: Call) -> Outcome:
        with self.borrowed():
            return self.make(call)

    def make(self, call: Call, reseed: bool = True) -> Outcome:
        """As ``attempt``, once the generators are ``borrowed``; or else without ``reseed``."""
        start, theta, context, device, other = call if self.simulator.batched else call.pick(0)
        seed = CallSeed(self.seed, start, call.rows)
        if device != "cpu":
            device = other = _resolved(device, required=self.simulator.device is not None)
        with self.generators.seeded(seed, other) if self.generators and reseed else nullcontext():
            try:
                return Outcome(start, seed.rows, self.simulator.call(theta, context, seed, device))
            except Failure as failure:
                return Outcome(start, seed.rows, None, str(failure))
            except (Exception, SystemExit) as error:
                reason = f"raised {type(error).__name__}: {str(error)[:_LONGEST_REASON]}"
                return Outcome(start, seed.rows, None, reason, traceback.format_exc(limit=-8))

    def run(self, calls: Iterable[Call], deliver: Callable[[Outcome], None]) -> None:
        remaining = iter(calls)
        for first in remaining:
            with self.borrowed():
                until = time.monotonic() + _SECONDS_PER_TURN
                for call in itertools.chain([first], remaining):
                    for outcome in settle(self.simulator, self.make, call):
                        deliver(outcome)
                    if time.monotonic() > until:
                        break


@functools.cache
def _resolved(device: str, required: bool) -> str:
    """``device``; on a worker that lacks it, the CPU, unless the user named it."""
    from .._tensors import resolve_device

    try:
        return str(resolve_device(device))
    except ValueError:
        if required:
            raise
        return "cpu"


def runs_of(marked: np.ndarray, start: int, stop: int) -> list[slice]:
    """Each stretch of marked rows within ``start:stop``."""
    edges = np.flatnonzero(np.diff(marked[start:stop], prepend=False, append=False)) + start
    return [slice(*pair) for pair in edges.reshape(-1, 2).tolist()]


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
        x = {name: _as_rows(part, rows, simulator.batched) for name, part in given.items()}
        filled = all(part.size for part in x.values())
        if filled and has_rows(x, rows):
            yield Outcome(start, rows, x)
            return
        if filled and whole and start == 0 and rows > 1:
            raise wrong_row_count(call, given)
        outcome = Outcome(start, rows, None, f"wrong shape: it {_mismatch(call, given)}")
    if rows == 1:
        yield outcome
        return
    size = -(-rows // _PARTS_OF_A_FAILED_CALL)
    for first in range(0, rows, size):
        yield from settle(simulator, attempt, call.pick(slice(first, first + size)), whole=False)


def _as_rows(part: np.ndarray, rows: int, batched: bool) -> np.ndarray:
    squeezed = rows == 1 and part.shape[:1] != (1,)
    part = part[None] if squeezed or not batched else part
    return part[:, None] if part.ndim == 1 else part


def has_rows(x: Parts, rows: int) -> bool:
    return all(part.shape[:1] == (rows,) for part in x.values())


def wrong_row_count(call: Call, x: Parts) -> ValueError:
    differ = len({part.shape[:1] for part in x.values()}) > 1
    cause = " The row counts of its parts differ." if differ else ""
    return ValueError(f"The simulator {_mismatch(call, x)}.{cause} {BATCHED_ADVICE}")


def _mismatch(call: Call, x: Parts) -> str:
    shapes = as_given({name: part.shape for name, part in x.items()})
    return (
        f"returned shape {shapes} for theta of shape {call.theta.shape}; "
        "expected one row of numbers for each row of theta"
    )
