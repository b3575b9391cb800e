"""A worker's main loop. It starts often, so it imports only the standard library until a job needs more."""

import contextlib
import ctypes
import json
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from typing import Any

from toolrl.runtime.secret_variables import secrets_in
from toolrl.runtime.workers.jobs import Jobs, error_reply

LENGTH = struct.Struct("!Q")
_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    if sys.platform == "linux":  # the kernel does it, even while native code holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    die_with(int(sys.argv[1]))
    # The pipes move to private descriptors, so that user code can print and read without touching them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs = Jobs()
    sys.addaudithook(jobs.audit)
    known = set(os.environ)

    def new_secrets() -> dict[str, Any]:
        """Those that the user's code has loaded itself, as from a `.env` file."""
        if len(os.environ) == len(known):
            return {}
        added = {name: os.environ[name] for name in os.environ.keys() - known}
        known.update(added)
        return {"secrets": secrets_in(added)}

    while header := requests.read(LENGTH.size):
        job, arguments = pickle.loads(requests.read(LENGTH.unpack(header)[0]))
        try:
            reply = json.dumps({"value": getattr(jobs, job)(**arguments)} | new_secrets(), default=str).encode()
        except BaseException as error:  # sys.exit() in a tool is that call's error too
            told = error_reply(error, 10_000) | {"traceback": traceback.format_exc()[-10_000:]}
            reply = json.dumps(told | new_secrets()).encode()
        with contextlib.suppress(BrokenPipeError):
            replies.write(LENGTH.pack(len(reply)) + reply)
            replies.flush()


if __name__ == "__main__":
    main()
