"""Outcomes on their way to being kept: judged, counted, and saved every second."""

from __future__ import annotations

import threading
import time
from collections import Counter
from typing import Protocol

import numpy as np

from .._messages import Progress
from .calls import Outcome

PENDING, DONE, FAILED = 0, 1, 2
_OPENING_ROWS = 30
_SECONDS_PER_SAVE = 0.8
_MOST_UNSAVED_BYTES = 2**25


class Sink(Protocol):
    """Where outcomes are kept: in memory, or in a store."""

    status: np.ndarray

    @property
    def x_shape(self) -> tuple[int, ...] | None: ...

    def save(self, outcomes: list[Outcome]) -> None: ...


class Memory:
    """The sink of a run without a store."""

    def __init__(self, rows: int) -> None:
        self.status = np.full(rows, PENDING, np.uint8)
        self.failures: dict[int, str] = {}
        self.x: np.ndarray | None = None

    @property
    def x_shape(self) -> tuple[int, ...] | None:
        return None if self.x is None else self.x.shape[1:]

    def save(self, outcomes: list[Outcome]) -> None:
        for start, rows, x, reason, _ in outcomes:
            self.status[start : start + rows] = FAILED if x is None else DONE
            if x is None:
                self.failures.update(dict.fromkeys(range(start, start + rows), reason))
                continue
            if self.x is None:
                self.x = np.zeros((len(self.status), *x.shape[1:]), x.dtype)
            elif x.dtype != self.x.dtype:
                self.x = self.x.astype(np.result_type(self.x, x), copy=False)
            self.x[start : start + rows] = x

    def result(self) -> np.ndarray:
        assert self.x is not None
        return with_nan(self.x, self.status == FAILED) if self.failures else self.x


def with_nan(x: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """``x`` with NaN in the ``failed`` rows; integers become floats that can hold them."""
    x = x if x.dtype.kind == "f" else x.astype(np.result_type(x, np.float32))
    x[failed] = np.nan
    return x


class NothingWorked(Exception):
    """None of a run's first rows gave usable output."""


class Ledger:
    """Passes outcomes to a sink, once the simulator has shown that it works.

    Until then they are held back, so that a broken simulator never marks rows as failed. The
    most common shape among the first rows becomes the shape of x.
    """

    def __init__(self, sink: Sink, rows: int, progress: Progress) -> None:
        self.sink, self.progress = sink, progress
        self.shape = sink.x_shape
        self.held: list[Outcome] = []
        self.trusted = False
        self._opening = np.flatnonzero(sink.status[:rows] == PENDING)[:_OPENING_ROWS]
        self._awaited = set(self._opening.tolist())
        self._unsaved: list[Outcome] = []
        self._unsaved_bytes = self._failed = 0
        self._saved_at = time.monotonic()
        self._error: Exception | None = None
        self._lock, self._saving = threading.RLock(), threading.Lock()
        self._closed = threading.Event()
        # Saves what is finished even while the simulator is stuck in a later call.
        self._clock: threading.Thread | None = None

    def __enter__(self) -> Ledger:
        if not isinstance(self.sink, Memory):
            self._clock = threading.Thread(target=self._save_regularly, daemon=True)
            self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._clock:
            self._clock.join()
        if self._error:
            raise self._error
        self._vote(self.held)
        self.save()

    def deliver(self, outcome: Outcome) -> None:
        if self._error:
            raise self._error
        with self._lock:
            if self.trusted:
                self._accept(outcome)
            else:
                self._hold(outcome)
        # The clock's thread cannot run while compiled code holds the interpreter's lock.
        overdue = time.monotonic() - self._saved_at > 1.5 * _SECONDS_PER_SAVE
        if overdue or self._unsaved_bytes > _MOST_UNSAVED_BYTES:
            self.save()

    def trust(self) -> None:
        self.trusted = True
        for outcome in self.held:
            self._accept(outcome)
        self.held = []

    def save(self) -> None:
        with self._saving:
            with self._lock:
                outcomes, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
                self._saved_at = time.monotonic()
            if outcomes:
                self.sink.save(outcomes)

    def _hold(self, outcome: Outcome) -> None:
        self.held.append(outcome)
        self._awaited -= set(range(outcome.start, outcome.start + outcome.rows))
        if outcome.x is not None and outcome.x.shape[1:] == self.shape:
            self.trust()
        elif not self._awaited:
            self._vote([held for held in self.held if held.start <= self._opening[-1]])
            self._vote(self.held)
            if not self.trusted:
                raise NothingWorked

    def _vote(self, outcomes: list[Outcome]) -> None:
        with self._lock:
            in_order = sorted(outcomes, key=lambda outcome: outcome.start)
            votes = Counter(outcome.x.shape[1:] for outcome in in_order if outcome.x is not None)
            if votes and self.shape is None:
                self.shape = votes.most_common(1)[0][0]
                self.trust()

    def _accept(self, outcome: Outcome) -> None:
        start, rows, x = outcome[:3]
        if x is not None and x.shape[1:] != self.shape:
            reason = f"wrong shape: {x.shape[1:]}, where other rows have {self.shape}"
            outcome = Outcome(start, rows, None, reason)
        self._unsaved.append(outcome)
        if outcome.x is None:
            self._failed += rows
        else:
            self._unsaved_bytes += outcome.x.nbytes
        self.progress.advance(rows, f"({self._failed} failed)" if self._failed else "")

    def _save_regularly(self) -> None:
        earlier: list[Outcome] = []
        try:
            while not self._closed.wait(_SECONDS_PER_SAVE):
                # Saving a slow simulator's first rows matters more than a full vote.
                if any(outcome.x is not None for outcome in earlier):
                    self._vote(self.held)
                earlier = list(self.held)
                self.save()
        except Exception as error:
            self._error = error
