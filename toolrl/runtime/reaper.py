"""Ends every process that toolrl has started, and all of theirs, even if toolrl itself is killed without warning.

They inherit a variable that marks them. A shell waits on a pipe that only toolrl holds, and then runs this module.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "TOOLRL_OWNER"
_BOOT = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import {__name__} as m; m.reap(sys.argv[1])"


@contextlib.contextmanager
def reaping() -> Iterator[dict[str, str]]:
    """Gives the variables for a child's environment."""
    mark = uuid.uuid4().hex
    command = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-P", "-c", _BOOT, mark]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet) as waiter:  # type: ignore[call-overload]
        try:
            yield {_VARIABLE: mark}
        finally:
            waiter.kill()


def reap(mark: str) -> None:
    import psutil

    for _ in range(3):  # one may be starting another
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get(_VARIABLE) == mark:
                with contextlib.suppress(OSError):  # each is in a session of toolrl's making, or of its own
                    os.killpg(os.getpgid(process.pid), signal.SIGKILL)
