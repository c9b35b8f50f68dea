"""Calls a function in a fresh Python process, so that its imports, memory and crashes stay out of the server."""

import ctypes
import errno
import faulthandler
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import psutil

from ortserve import errors
from ortserve.extras import MAIN_EXTRAS

Progress = Callable[[str], None]  # takes the stage that the work has reached
WARNING = "warning: "  # text for a `Progress` that starts with this is a warning, not a stage

_PR_SET_PDEATHSIG = 1
_LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)  # Windows has no niceness


class Children:
    """Starts child processes from any thread, and ends those still running on `close`."""

    def __init__(self, log_output: bool = False) -> None:
        """With `log_output`, what a child prints goes through our log and not straight to stderr."""
        self._stderr = subprocess.PIPE if log_output else None
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()
        self._closed = False

    def call(self, function: str, arguments: dict[str, Any], progress: Progress, low_priority: bool = False) -> Any:
        """Returns `function(**arguments, progress=...)`, where `function` is "module:name" and values are JSON.

        An `OrtserveError` in the child is raised here with its class and message.
        """
        with self._lock:
            if self._closed:
                raise errors.StoppedError("stopped before it was done")
            # -P: files in the working directory must not shadow libraries.
            command = [sys.executable, "-P", "-m", __name__, function, json.dumps(arguments)]
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the parent, which knows that the child has not failed
            )
            self._running.add(process)
        if low_priority:
            with suppress(psutil.Error):  # threads inherit the priority, and the child has started none yet
                psutil.Process(process.pid).nice(_LOW_PRIORITY)
        if process.stderr:
            threading.Thread(target=_log_lines, args=(process.stderr,), daemon=True).start()
        outcome: dict[str, Any] = {}
        with process:
            for message in map(json.loads, process.stdout or ()):
                if "progress" in message:
                    with suppress(errors.StoppedError):  # `close` is ending the child
                        progress(message["progress"])
                else:
                    outcome = message
        with self._lock:
            self._running.discard(process)
        if "result" in outcome:
            return outcome["result"]
        if "error" in outcome:
            raise getattr(errors, outcome["class"])(outcome["error"])
        code = process.returncode
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = "; the machine may have run out of memory" if code == -9 else ""
        ending = "passed its time limit" if code < 0 and -code == signal.SIGALRM else ending
        kind = errors.StoppedError if -code in (signal.SIGINT, signal.SIGTERM, 9) else errors.OrtserveError
        raise kind(f"the child process {ending}{hint}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = list(self._running)
        for process in running:
            with suppress(psutil.Error):  # a model's own subprocesses would keep our pipe open
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
            process.kill()
            process.wait()

    def cpu_seconds(self) -> float | None:
        """The CPU time of the running children, to a tenth of a second. None if no child is running."""
        with self._lock, suppress(psutil.Error):
            times = [psutil.Process(process.pid).cpu_times() for process in self._running]
            return round(sum(each.user + each.system for each in times), 1) if times else None
        return None


def end_with_parent() -> None:
    """On Linux, has this process killed when the thread that started it ends, however that comes about."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_after(seconds: float) -> None:
    """Has the system kill this child after `seconds`, even if it is stuck in a driver. Windows has no such timer."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _log_lines(stream: Iterable[str]) -> None:
    with suppress(ValueError):  # the pipe is closed once the child has ended
        for line in stream:
            if line.strip():
                logging.getLogger("ortserve.child").info("%s", line.rstrip())


def _main(function: str, arguments: str) -> None:
    gc.set_threshold(100_000)  # imports and tracing make millions of objects, and spend a tenth of their time in GC
    warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ortserve").setLevel(os.environ.get("ORTSERVE_LOG_LEVEL", "").strip().upper() or "INFO")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    end_with_parent()
    # Messages get the real stdout to themselves; whatever a model or library prints goes to stderr.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def send(message: dict[str, Any]) -> None:
        channel.write(json.dumps(message) + "\n")  # in one piece, since threads may report at once

    try:
        call = resolve_name(function)
        send({"result": call(**json.loads(arguments), progress=lambda text: send({"progress": text}))})
    except errors.OrtserveError as error:
        shared = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        send({"class": shared.__name__, "error": str(error)})
    except ModuleNotFoundError as error:
        fix = f"converting needs {MAIN_EXTRAS}; or serve the result of `ortserve build`"
        send({"class": "OrtserveError", "error": f"{error.name} is not installed: {fix}"})
    except Exception as error:
        logging.getLogger("ortserve").debug("%s failed", function, exc_info=True)
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "; free some space with `ortserve cache prune`, or set ORTSERVE_CACHE_DIR" if full else ""
        send({"class": "OrtserveError", "error": errors.first_line(error) + fix})


if __name__ == "__main__":
    _main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # tearing torch down takes a second, and a model's stray thread would keep us alive
