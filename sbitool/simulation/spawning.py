"""Worker processes where torch cannot be forked: each is a new interpreter, started by loky."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from .forking import become_worker
from .processes import GUARD, kill_family


class Spawner:
    """Starts and stops workers as a ``ForkServer`` does."""

    def __init__(self) -> None:
        self._workers: dict[int, tuple[BaseProcess, ExitStack]] = {}
        # Starting a process reaps those that have ended, which would race with joining one.
        self._lock = threading.Lock()

    def start_worker(self) -> tuple[int, Connection]:
        from loky.backend import get_context

        context, caller = get_context("loky"), multiprocessing.current_process()
        ours, theirs = context.Pipe()
        process = context.Process(target=_begin, args=(theirs,))
        with self._lock, theirs:
            # Dask's workers are daemons, which may have no children lest those outlive them.
            was_daemon, caller.daemon = caller.daemon, False
            try:
                process.start()
            finally:
                caller.daemon = was_daemon
            self._workers[process.pid] = process, (guarded := ExitStack())
            guarded.enter_context(GUARD.watching(process.pid))
        return process.pid, ours

    def stop_worker(self, pid: int) -> int:
        process, guarded = self._workers.pop(pid)
        with self._lock, guarded:
            kill_family(pid)
            process.join()
        return process.exitcode or 0

    def close_if_idle(self) -> None:
        """Nothing is kept between runs."""


def _begin(connection: Connection) -> None:
    if hasattr(os, "setsid"):
        os.setsid()
        os.set_inheritable(connection.fileno(), False)
    else:  # Ctrl-C is for the caller, which saves and cleans up
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    become_worker(connection)
