"""Worker processes, forked on Linux from a server that has torch loaded and has never used it.

So a worker starts in milliseconds, where a new interpreter takes seconds: after every crash, and
in every round. No thread, lock or GPU context of the caller is inherited. The server ends its
workers when its caller goes away, however that happens.
"""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import signal
import socket
import subprocess
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe

from .processes import kill_family, python_command

_IDLE_SECONDS = 60.0


class ForkServer:
    """The caller's handle on a server, which starts on demand and stops when left idle."""

    _control: Connection

    def __init__(self, modules: list[str]) -> None:
        self.modules = modules
        self._forget()
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._workers: set[int] = set()
        self._lock = threading.RLock()
        self._timer = threading.Timer(0, self.close_if_idle)

    def start_worker(self) -> tuple[int, Connection]:
        """A new worker's process id, and the connection on which it expects its main function."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self._process is not None and self._process.poll() is not None:
                self.close()
            if self._process is None:
                self._launch()
            try:
                self._control.send(None)
                reduction.send_handle(self._control, theirs.fileno(), 0)
                pid = self._control.recv()
            except BaseException as error:
                self.close()
                if isinstance(error, EOFError | OSError):
                    raise RuntimeError("A worker could not start; see its error above.") from error
                raise
            self._workers.add(pid)
        return pid, ours

    def stop_worker(self, pid: int) -> int:
        """End a worker and all that it started, and return its exit code."""
        with self._lock:
            try:
                self._control.send(pid)
                code = self._control.recv()
            except (EOFError, OSError):  # somebody killed the server
                kill_family(pid)
                code = -signal.SIGKILL
            self._workers.discard(pid)
            self._timer.cancel()
            if not self._workers:
                self._timer = threading.Timer(_IDLE_SECONDS, self.close_if_idle)
                self._timer.daemon = True
                self._timer.start()
        return code

    def close_if_idle(self) -> None:
        with self._lock:
            if not self._workers:
                self.close()

    def close(self) -> None:
        self._timer.cancel()
        if self._process is not None:
            process, self._process = self._process, None
            self._control.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5 if self._workers else 0)
            process.kill()
            process.wait()

    def _launch(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C reaches only the caller, which saves and cleans up.
            self._process = subprocess.Popen(
                python_command(serve, theirs.fileno(), self.modules),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def serve(descriptor: int, modules: list[str]) -> None:
    """The server: fork a worker for each ``None`` received, and end one for each process id."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all of a job at once
    for name in modules:
        import_module(name)
    gc.freeze()  # or each worker's first collection would copy all of the server's memory
    control = Connection(descriptor)
    alive: set[int] = set()
    try:
        while True:
            pid = control.recv()
            if pid is None:
                with socket.socket(fileno=reduction.recv_handle(control)) as line:
                    pid = os.fork()
                    if pid == 0:
                        control.close()
                        os.setsid()
                        signal.signal(signal.SIGTERM, signal.SIG_DFL)
                        line.set_inheritable(False)
                        become_worker(Connection(line.detach()))
                alive.add(pid)
                control.send(pid)
            else:
                control.send(_reap(pid) if pid in alive else -signal.SIGKILL)
                alive.discard(pid)
    except (EOFError, OSError):
        for pid in alive:
            _reap(pid)
        os._exit(0)


def become_worker(connection: Connection) -> None:
    """Run the main function that arrives on ``connection``, and never return."""
    try:
        pickle.loads(connection.recv_bytes())(connection)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(pid: int) -> int:
    kill_family(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
