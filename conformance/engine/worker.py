"""A worker process, so that a crash, a hang or a poisoned CUDA context costs one call.

A parent that has imported torch and never touches CUDA forks each worker, so a new one is ready in
milliseconds. Unlike `multiprocessing`, this never imports the user's main module again.
"""

from __future__ import annotations

import faulthandler
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

T = TypeVar("T")

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); __import__(sys.argv[3]); "
    "from conformance.engine.worker import _fork_workers; _fork_workers(int(sys.argv[2]))"
)
_GRACE_SECONDS = 3.0
_DAY = 86_400.0
_timed_by: ContextVar[Connection | None] = ContextVar("timed_by", default=None)


class WorkerLost(Exception):
    """The worker ended without an answer. The next call starts another."""


class Crashed(WorkerLost):
    pass


class Hung(WorkerLost):
    pass


class _Parent:
    """The process that forks workers. Any number of threads may ask it to."""

    def __init__(self, preload: str) -> None:
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(sys.path), str(theirs.fileno()), preload],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the process that the user started.
            )
        self._talking = threading.Lock()

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs, self._talking:
            self._control.send(None)
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return ours.recv(), ours  # Start-up does not count against a call's timeout.

    def reap(self, worker: int, grace: float) -> int:
        with self._talking:
            self._control.send((worker, grace))
            return int(self._control.recv())

    def close(self) -> None:
        with self._talking:
            self._control.close()
        self._process.kill()  # It has no worker now, and may still be importing.
        self._process.wait()


class Worker:
    """Calls module-level functions in another process, which keeps its state between calls."""

    def __init__(self, preload: str | Worker, set_up: Callable[[], object] | None = None) -> None:
        """Starts to import the module `preload`, which every worker process then finds ready.

        Given another worker, it shares that one's imports, and must be closed before it.
        Each new process calls `set_up` first.
        """
        self._set_up = set_up
        self._owns_parent = isinstance(preload, str)
        self._parent: _Parent = _Parent(preload) if isinstance(preload, str) else preload._parent
        self._process, self._is_closed = 0, False
        self._connection: Connection | None = None
        self._ending = threading.RLock()  # On Ctrl-C, two threads may end the worker at once.

    def call(
        self,
        function: Callable[..., T],
        *args: object,
        timeout: float | None = None,
        deadline: float = math.inf,
    ) -> T:
        """`timeout` limits each stretch between `untimed` blocks, and `deadline` the whole call."""
        try:
            if (connection := self._connection) is None:
                connection = self._start()
                if self._set_up:
                    self.call(self._set_up, deadline=deadline)
            connection.send(sys.path)
            connection.send((function, args))
            message: Any = True
            while isinstance(message, bool):  # It says whether what follows is timed.
                limit = min(timeout if message and timeout else _DAY, deadline - time.monotonic())
                if not connection.poll(max(min(limit, _DAY), 0)):
                    self.retire()
                    raise Hung(f"no answer in {limit:.3g} s")
                message = connection.recv()
        except (EOFError, OSError):
            raise Crashed(_describe_exit(self.retire(_GRACE_SECONDS))) from None
        except KeyboardInterrupt:
            self.retire()
            raise
        succeeded, answer = message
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
            return self._parent.reap(self._process, grace)

    def close(self, grace: float = _GRACE_SECONDS) -> None:
        with self._ending:
            self._is_closed = True
            with suppress(EOFError, OSError):
                self.retire(grace)
            if self._owns_parent:
                self._parent.close()

    def _start(self) -> Connection:
        process, connection = self._parent.fork()
        with self._ending:
            self._process, self._connection = process, connection
            if self._is_closed:
                raise EOFError
        return connection


@contextmanager
def untimed() -> Iterator[None]:
    """In a worker, the block is the checker's own work, and so no hang of the kernel's."""
    connection = _timed_by.get()
    token = _timed_by.set(None)
    if connection:
        connection.send(False)
    try:
        yield
    finally:
        _timed_by.reset(token)
        if connection:
            connection.send(True)


def _describe_exit(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def _fork_workers(descriptor: int) -> None:
    control, workers = Connection(descriptor), set()
    with suppress(EOFError, OSError):
        while True:
            if request := control.recv():
                workers.discard(request[0])
                control.send(_reap(*request))
                continue
            handle = recv_handle(control)
            if (worker := os.fork()) == 0:
                control.close()
                _serve(Connection(handle))
                return
            os.close(handle)
            workers.add(worker)
    for worker in workers:  # The user's process was killed.
        with suppress(OSError):
            _reap(worker, 0)
    os._exit(0)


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
    with suppress(EOFError, OSError):
        connection.send(os.getpid())
        _timed_by.set(connection)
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
