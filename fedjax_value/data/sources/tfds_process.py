"""Prepare a TFDS data set in a process of its own, where downloads can be limited and ended.

TFDS has no option for either. Left alone, it retries a dead host for minutes, waits on a silent one
for ever, and after one file fails leaves the others running and logging in threads.

This file is also that process's script, so it imports nothing from our package.
"""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

RETRIES = 2
TIMEOUT_SECONDS = 15


def prepare_in_subprocess(make_builder: Callable[[], Any]) -> None:
    """Run `prepare` in a new process, which ends with this call. Raise if it fails."""
    job = pickle.dumps((sys.path, TIMEOUT_SECONDS, pickle.dumps(make_builder)))
    bars = None if sys.stderr.isatty() else subprocess.DEVNULL
    # Not `multiprocessing`: a fork is unsafe beside JAX, and a spawn reruns the user's script.
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=bars) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(job)
            failure = child.stdout.read().decode(errors="replace")
        finally:
            child.stdin.close()
            child.wait()
    if child.returncode:
        raise RuntimeError(failure or f"its process ended with status {child.returncode}")


def prepare(make_builder: Callable[[], Any]) -> None:
    """Download and prepare. TFDS gives the folder its name only once it is complete."""
    import tensorflow_datasets as tfds

    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    make_builder().download_and_prepare(download_config=config)


def _limit_requests(seconds: float) -> None:
    """Limit the tries of each request, and each wait for a connection or for more bytes."""
    from requests.adapters import HTTPAdapter

    send = HTTPAdapter.send

    def limited(self: HTTPAdapter, request: Any, **options: Any) -> Any:
        self.max_retries = self.max_retries.new(total=RETRIES)
        options["timeout"] = seconds
        return send(self, request, **options)

    HTTPAdapter.send = limited  # pyright: ignore[reportAttributeAccessIssue]
    socket.setdefaulttimeout(seconds)  # For FTP. Requests overrides it.


def _stop_with_caller() -> None:
    os.read(0, 1)  # Returns when the caller closes the pipe, or dies.
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    # Ctrl-C is the caller's to handle. Stopping by an exception lets TFDS remove its folder.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable(logging.CRITICAL)
    caller, status = os.dup(1), 1
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # TFDS prints banners.
    try:
        sys.path[:], seconds, make_builder = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_caller, daemon=True).start()
        _limit_requests(seconds)
        prepare(pickle.loads(make_builder))
        status = 0
    except Exception as error:
        with contextlib.suppress(OSError):
            os.write(caller, (str(error).strip() or type(error).__name__).encode(errors="replace"))
    finally:
        os._exit(status)  # An ordinary exit would wait for the other downloads.


if __name__ == "__main__":
    _main()
