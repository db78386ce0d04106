"""A function in a process of its own, which ends when its parent does.

Unlike multiprocessing, this never imports the parent's main script, so the script needs no `__main__` guard.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import cloudpickle

_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from tilewise.child import main; main()"


class Child:
    def __init__(self, function: Callable[[], None], environment: Mapping[str, str], fds: Sequence[int] = ()) -> None:
        # In a session of its own, it does not get the terminal's Ctrl-C, which is for the parent to handle.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(os.getpid())],
            stdin=subprocess.PIPE,
            env={**os.environ, **environment},
            pass_fds=fds,
            start_new_session=True,
            bufsize=0,
        )
        self._send = threading.Thread(target=self._write, args=(pickle.dumps(sys.path) + cloudpickle.dumps(function),))
        self._send.start()  # the pipe may fill before the child reads

    def ended(self) -> str | None:
        """How it ended, if it has."""
        status = self._process.poll()
        return None if status is None else f"was killed by signal {-status}" if status < 0 else f"exited with {status}"

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._send.join()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            while data:
                data = data[self._process.stdin.write(data) :]


def main() -> None:
    def watch() -> None:
        # An orphan gets a new parent. The end of stdin would not do: the parent's forks may keep the pipe open.
        while os.getppid() == int(sys.argv[1]):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    pickle.load(sys.stdin.buffer)()
