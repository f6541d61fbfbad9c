"""Stopping on SIGTERM, as a scheduler asks: at the next point where the run can be saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Slurm and Kubernetes kill a job 30 seconds after SIGTERM, by default.
GRACE_SECONDS = 20


class Terminated(KeyboardInterrupt):
    """The process was sent SIGTERM."""


@dataclasses.dataclass
class _Process:
    can_save: bool = False
    asked: bool = False


_process = _Process()


def expect_saves() -> None:
    """Say that a loop is under way that saves when `asked`, and then calls `stop_if_asked`."""
    _process.can_save = True


def asked() -> bool:
    """Whether SIGTERM has come, and is waiting for a save."""
    return _process.asked


def stop_if_asked() -> None:
    """Call this where all the work so far is saved."""
    if _process.asked:
        raise Terminated


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
    """Turn the signal into `Terminated`: after the next save, or at once if none can come."""
    if threading.current_thread() is not threading.main_thread():  # Only it may handle signals.
        yield
        return
    deadline = threading.Timer(GRACE_SECONDS, signal.raise_signal, [signal.SIGTERM])

    def handle(*_: Any) -> None:
        if _process.asked or not _process.can_save:
            raise Terminated
        _process.asked = True
        deadline.start()

    _process.can_save = False
    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        deadline.cancel()
        signal.signal(signal.SIGTERM, previous)
        _process.asked = False
