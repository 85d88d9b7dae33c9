"""The near end of a worker process, for the tuner and for `doctor`."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

_START_SECONDS = 300


class Fault(Exception):
    """A request raised, hung, or took its worker down."""


class Closed(Exception):
    """The tuner is stopping."""


class Worker:
    """Starts its process when needed: at first, and again after `stop`.

    It is no `multiprocessing.Process`, which would either fork JAX's threads or run the caller's script again.
    """

    def __init__(
        self, gpu: int | None, timeout: float, module: str = "jaxattn.tools.tuning.worker", shares_gpu: bool = True
    ) -> None:
        self._module = module
        self._timeout, self._closed, self._lock = timeout, False, threading.Lock()
        self._gpu = "all" if gpu is None else str(gpu)
        self._process: subprocess.Popen[bytes] | None = None
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        if shares_gpu:  # Each must hand its memory back after its turn.
            self._environment["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        if gpu is None:
            self._environment["JAX_PLATFORMS"] = "cpu"

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(self, method: str, *arguments: Any, patiently: bool = False) -> Any:
        """Calls a method of what the module serves. `patiently` gives it as long as starting may take."""
        if not self.running:
            self._start()
            self._exchange("start", (), _START_SECONDS)
        return self._exchange(method, arguments, _START_SECONDS if patiently else self._timeout)

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise Closed
            self._resources = resources = contextlib.ExitStack()
            self._connection, theirs = multiprocessing.Pipe()
            resources.enter_context(self._connection)
            self._log = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module, str(theirs.fileno()), self._gpu],
                    stdin=subprocess.PIPE,
                    stdout=self._log,
                    stderr=self._log,
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # So that a compiler that it has started dies with it.
                )
            resources.enter_context(self._process)

    def _exchange(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout):
                self.stop()
                raise Fault(f"it hung: no answer in {timeout:g} s")
            error, result = self._connection.recv()
        except (EOFError, OSError):
            if self._closed:
                raise Closed from None
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            code = self.stop()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Fault(f"it crashed ({how}) {last_words}".strip()) from None
        if error:
            raise Fault(error)
        return result

    def stop(self) -> int:
        """Returns the exit status."""
        with self._lock:
            if (process := self._process) is None:
                return 0
            self._kill()
            self._process = None
            self._resources.close()
            return process.returncode

    def close(self) -> None:
        """From another thread: ends the request in flight, and refuses any more."""
        with self._lock:
            self._closed = True
            self._kill()

    def _kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
