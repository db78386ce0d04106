"""Starting an engine's worker, giving it jobs and watching its memory."""

import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

# Peers report usage and probe for their address unless told not to.
_LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


class Session:
    def __init__(self, python, kind, options, environment, log):
        theirs, ours = reversed(os.pipe())
        self._process = subprocess.Popen(
            [python, "-P", Path(__file__).with_name("worker.py"), kind, json.dumps(options), str(theirs)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            text=True,
            pass_fds=[theirs],
            env=os.environ | _LOCAL | {"HF_HUB_OFFLINE": "1"} | environment,
            start_new_session=True,
        )
        os.close(theirs)
        self._results, self._log, self._ended = os.fdopen(ours), log, threading.Event()
        self.peak_bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._ended.set()
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def run(self, job):
        """Between its jobs an engine is stopped, so that its idle threads take nothing from the others."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (line := self._results.readline()):
            raise SystemExit(f"the engine ended; see {self._log.name}")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return json.loads(line)

    def _watch(self):
        root = psutil.Process(self._process.pid)
        while not self._ended.wait(0.25):
            with suppress(psutil.Error):
                if root.status() == psutil.STATUS_STOPPED:
                    continue
                family = [root, *root.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(process.memory_info().rss for process in family))
