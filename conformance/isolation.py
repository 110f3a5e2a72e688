"""A worker process, so that a crash, a hang or a poisoned CUDA context costs one call.

A parent that has imported torch and never touches CUDA forks each worker, so a new one is ready in
milliseconds. Unlike `multiprocessing`, this never imports the user's main module again.
"""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

T = TypeVar("T")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); __import__(sys.argv[3]); "
    "from conformance.isolation import _fork_workers; _fork_workers(int(sys.argv[2]))"
)
_GRACE_SECONDS = 3.0


class WorkerLost(Exception):
    """The worker ended without an answer. The next call starts another."""


class Crashed(WorkerLost):
    pass


class Hung(WorkerLost):
    pass


class Worker:
    """Calls module-level functions in another process, which keeps its state between calls."""

    def __init__(self, preload: str) -> None:
        """Starts to import the module `preload`, which every worker then finds ready."""
        self._control, theirs = Pipe()
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(sys.path), str(theirs.fileno()), preload],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the process that the user started.
            )
        self._connection: Connection | None = None
        self._ending = threading.RLock()  # On Ctrl-C, two threads may end the worker at once.

    def call(self, function: Callable[..., T], *args: object, timeout: float | None = None) -> T:
        connection = self._connection or self._start()
        try:
            connection.send(sys.path)
            connection.send((function, args))
            if not connection.poll(timeout):
                self.retire()
                raise Hung(f"no answer in {timeout:g} s")
            succeeded, answer = connection.recv()
        except (EOFError, ConnectionError):
            raise Crashed(_describe_exit(self.retire(_GRACE_SECONDS))) from None
        except KeyboardInterrupt:
            self.retire()
            raise
        if not succeeded:
            raise answer
        result: T = answer
        return result

    def retire(self, grace: float = 0.0) -> int:
        """Ends the current worker, by force after `grace` seconds, and returns its exit code."""
        with self._ending:
            if self._connection is None:
                return 0
            self._connection.close()
            self._connection = None
            self._control.send(grace)
            return int(self._control.recv())

    def close(self, grace: float = _GRACE_SECONDS) -> None:
        with self._ending:
            with suppress(EOFError, OSError):
                self.retire(grace)
            self._control.close()
            self._parent.kill()  # It has no worker now, and may still be importing.
            self._parent.wait()

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), self._parent.pid)
        ours.recv()  # Start-up does not count against a call's timeout.
        self._connection = ours
        return ours


def _describe_exit(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def _fork_workers(descriptor: int) -> None:
    control = Connection(descriptor)
    while True:
        try:
            handle = recv_handle(control)
        except (EOFError, OSError):
            os._exit(0)
        worker = os.fork()
        if worker == 0:
            control.close()
            _serve(Connection(handle))
            return
        os.close(handle)
        try:
            control.send(_reap(worker, control.recv()))
        except (EOFError, OSError):  # The user's process was killed.
            with suppress(OSError):
                _reap(worker, 0)


def _reap(worker: int, grace: float) -> int:
    deadline = time.monotonic() + grace
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        if time.monotonic() >= deadline:
            os.kill(worker, signal.SIGKILL)
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def _serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        connection.send("ready")
        while True:
            sys.path[:] = connection.recv()
            answer = _answer(connection.recv_bytes())
            sys.stdout.flush()
            connection.send(answer)


def _answer(request: bytes) -> tuple[bool, Any]:
    try:
        function, args = pickle.loads(request)
        return True, function(*args)
    except Exception as error:
        trace = traceback.format_exc()
        try:
            sendable: Exception = pickle.loads(pickle.dumps(error))
        except Exception:
            sendable = RuntimeError(f"{type(error).__name__}: {error}")
        sendable.add_note(f"In the worker:\n{trace}")
        return False, sendable
