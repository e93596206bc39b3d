"""Writing a store: data first and status last, so that a kill at any moment leaves it whole."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from .. import __version__
from .._messages import listed, warn
from .._random import draw_seed
from .calls import DEFAULT_BATCHES, Outcome
from .chunks import ChunkedArray, DamagedStore, sync_folder, write_json
from .ledger import DONE, FAILED, PENDING
from .proposals import Proposal, difference
from .store import FORMAT, LOCK, VERSION, WIDER_X, Store, read_record

_RELEASES = f"sbitool {__version__}, torch {torch.__version__}, numpy {np.__version__}"
_OLD_X = "status/old_x"


class StoreWriter(Store):
    """The one writer of a store. The system lifts its lock when its process dies."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike | Store):
            raise TypeError(f"store is {path!r}; expected the path of a folder.")
        self.path = path.path if isinstance(path, Store) else Path(path).expanduser().resolve()

    def __enter__(self) -> StoreWriter:
        if self.path.exists():
            read_record(self.path)  # before anything is written into somebody else's folder
        with ExitStack() as stack, self._writing():
            (self.path / LOCK).parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
            except filelock.Timeout:
                raise ValueError(
                    f"The store {self.path} is locked: another writer is running. Wait for it "
                    "to end, or use another folder."
                ) from None
            super().__init__(self.path)
            self._clear_drafts()
            self._unlock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._unlock.close()

    def plan(
        self,
        proposal: Proposal,
        rows: int,
        seed: int | None,
        batches: Sequence[Sequence[int]] | None,
    ) -> np.ndarray:
        """Start, resume or extend the store, and return all of its theta."""
        wanted: dict[str, Any] = {
            "names": proposal.names,
            "proposal": proposal.record(),
            "seed": self.record.get("seed") if seed is None else seed,
            "batch_sizes": batches and [list(step) for step in batches],
        }
        with self._writing():
            if not len(self) and not self._damaged_status:
                self._start(wanted)
            self._check_same(wanted)
            planned = len(self.status)
            theta = proposal.draw(max(rows, planned), self.record["seed"])
            if planned:
                self._adopt_theta(theta, proposal)
                self._forget_damaged_rows()
            if rows > planned:
                self._extend(theta, planned)
        return theta

    def save(self, outcomes: list[Outcome]) -> None:
        outcomes = sorted(outcomes, key=lambda outcome: outcome.start)
        done = [(start, x) for start, _, x, _, _ in outcomes if x is not None]
        failed = [
            (start, np.full(rows, reason.encode(errors="replace").decode(), object))
            for start, rows, x, reason, _ in outcomes
            if x is None
        ]
        first, last = outcomes[0].start, max(start + rows for start, rows, *_ in outcomes)
        status = self.status[first:last].copy()
        for start, rows, x, _, _ in outcomes:
            status[start - first : start - first + rows] = FAILED if x is None else DONE
        with self._writing():
            if done:
                dtype = np.result_type(*{x.dtype for _, x in done})
                self._x_for(done[0][1].shape[1:], dtype).update(done, self.status == DONE)
            self._array("reason").update(failed)
            self._array("status").update([(first, status)])
        self.status[first:last] = status

    def _start(self, wanted: dict[str, Any]) -> None:
        """Begin afresh: a store with no finished row binds nobody to its settings."""
        self.record = {
            "format": FORMAT,
            "format_version": VERSION,
            "made_with": _RELEASES,
            **wanted,
        }
        self.record["seed"] = draw_seed() if wanted["seed"] is None else wanted["seed"]
        self.record["batch_sizes"] = wanted["batch_sizes"] or list(map(list, DEFAULT_BATCHES))
        self._write_record(ends=[0])
        for name in ("theta", "x", "reason"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        self.names, self.status, self._arrays = wanted["names"], self.status[:0], {}

    def _check_same(self, wanted: dict[str, Any]) -> None:
        seed, batches = wanted["seed"], wanted["batch_sizes"]
        if seed not in (None, self.record["seed"]):
            self._refuse("seed", f"it was {self.record['seed']}, and is now {seed}")
        if wanted["names"] != self.names:
            names = f"{listed(self.names)}, and are now {listed(wanted['names'])}"
            self._refuse("prior", f"the parameter names were {names}")
        if found := difference(self.record["proposal"], wanted["proposal"]):
            self._refuse("prior or proposal", found)
        if batches not in (None, self.record["batch_sizes"]):
            sizes = listed(size for _, size in self.record["batch_sizes"])
            self._refuse(
                "batch_size", f"calls had {sizes} rows, and would now have {batches[0][1]}"
            )

    def _refuse(self, what: str, how: str) -> None:
        raise ValueError(
            f"The store {self.path} was made with another {what}: {how}. "
            "Resume with the same one, or use another folder."
        )

    def _adopt_theta(self, theta: np.ndarray, proposal: Proposal) -> None:
        """Replace the fresh draws by the stored ones, which another device may not repeat."""
        array = self._array("theta")
        # The draws are all that tells two priors of the user's own class apart.
        must_repeat = proposal.is_prior and self.record["made_with"] == _RELEASES
        for index, rows, place in array.cover(0, len(self.status)):
            try:
                stored = array.read_chunk(index)[place]
            except DamagedStore:
                self._forget(array, index, rows)
                array.update([(rows.start, theta[rows])])
                continue
            close = np.isclose(stored, theta[rows], rtol=1e-6, atol=1e-4 * stored.std(axis=0))
            if must_repeat and index == 0 and not close.all():
                row = int(np.argmin(close.all(axis=1)))
                draws = f"[{listed(stored[row])}], and is now [{listed(theta[row])}]"
                self._refuse("prior", f"its draw {row} was {draws}")
            theta[rows] = stored

    def _forget_damaged_rows(self) -> None:
        array = self._array("status")
        for index, rows, _ in array.cover(0, len(self.status)):
            if index in self._damaged_status:
                self._forget(array, index, rows)
        self._damaged_status = {}
        for name, status in (("x", DONE), ("reason", FAILED)):
            if not (self.path / name).exists() and status not in self.status:
                continue
            array = self._array(name)
            for index, rows, _ in array.cover(0, len(self.status)):
                try:
                    array.read_chunk(index)
                except DamagedStore:
                    if status in self.status[rows]:
                        self._forget(array, index, rows)
                    array.discard(index)

    def _forget(self, array: ChunkedArray, index: int, rows: slice) -> None:
        warn(
            f"Chunk {index} of {array.folder} is damaged or missing, so rows {rows.start} to "
            f"{rows.stop - 1} are simulated again."
        )
        array.discard(index)
        self.status[rows] = PENDING
        self._array("status").update([(rows.start, self.status[rows])])

    def _extend(self, theta: np.ndarray, planned: int) -> None:
        rows, added = len(theta), np.full(len(theta) - planned, PENDING, np.uint8)
        if not planned:
            ChunkedArray.create(self.path / "theta", rows, theta.shape[1:], theta.dtype)
            ChunkedArray.create(self.path / "status", rows, (), np.uint8)
            ChunkedArray.create(self.path / "reason", rows, (), object)
        for name in ("theta", "status", "reason", "x"):
            if (self.path / name / "zarr.json").exists():
                self._array(name).resize(rows)
        self._array("theta").update([(planned, theta[planned:])])
        # Every chunk of status exists from the start, so that a missing one is known as lost.
        self._array("status").update([(planned, added)])
        self._write_record(ends=[*filter(None, self.record["ends"]), rows])
        self.status = np.concatenate([self.status, added])

    def _write_record(self, ends: list[int]) -> None:
        self.record["ends"] = ends
        group = {"zarr_format": 3, "node_type": "group", "attributes": self.record}
        write_json(self.path / "zarr.json", group)

    def _x_for(self, event: tuple[int, ...], dtype: np.dtype) -> ChunkedArray:
        """The array x, made or widened so that it holds ``dtype`` without loss."""
        if not (self.path / "x/zarr.json").exists():
            self._arrays["x"] = ChunkedArray.create(self.path / "x", len(self.status), event, dtype)
        old = self._array("x")
        if not np.can_cast(dtype, old.dtype):
            dtype = np.result_type(dtype, old.dtype)
            new = ChunkedArray.create(self.path / WIDER_X, old.rows, event, dtype, old.chunk_rows)
            for index, rows, _ in old.cover(0, len(self.status)):
                if DONE in self.status[rows]:
                    new.write_chunk(index, old.read_chunk(index).astype(dtype))
            sync_folder(new.folder)
            old.folder.rename(self.path / _OLD_X)
            self._clear_drafts()
            del self._arrays["x"]
        return self._array("x")

    def _clear_drafts(self) -> None:
        """Finish or undo what a killed writer left half done."""
        if not (self.path / "x").exists():
            with suppress(FileNotFoundError):
                (self.path / WIDER_X).rename(self.path / "x")
        for name in (WIDER_X, _OLD_X):
            shutil.rmtree(self.path / name, ignore_errors=True)
        for draft in self.path.glob("**/.*.tmp"):
            draft.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write to the store {self.path}: {error.strerror or error}. If the disk "
                "is full, free some space. The rows saved so far are intact, and the same call "
                "goes on from them",
            ) from error
