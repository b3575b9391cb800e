"""Runs this same command in several processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from toolrl.distributed.process_group import RENDEZVOUS

_SECONDS_TO_FOLLOW = 15


def _variables(rank: int, count: int, meeting: str) -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    defaults = {"OMP_NUM_THREADS": max(1, (os.cpu_count() or 1) // count), "GLOO_SOCKET_IFNAME": loopback}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, RENDEZVOUS: meeting}
    place |= {"MASTER_ADDR": "127.0.0.1", "TOOLRL_PARENT": os.getpid()}
    return {name: str(value) for name, value in (defaults | dict(os.environ) | place).items()}


def run_processes(count: int, module: str = "toolrl") -> int:
    """Returns the exit status. A failure is shared, so the others get a moment to end by themselves."""
    with tempfile.TemporaryDirectory(prefix="toolrl-") as folder:
        command = [sys.executable, "-P", "-m", module, *sys.argv[1:]]
        # In sessions of their own, so that each hears a Ctrl-C once, from here.
        children = [
            subprocess.Popen(command, env=_variables(rank, count, f"file://{folder}/meeting"), start_new_session=True)
            for rank in range(count)
        ]

        def pass_on(*_: object) -> None:
            for child in children:
                child.send_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, pass_on)
        deadline = float("inf")
        try:
            while None in (statuses := [child.poll() for child in children]) and time.monotonic() < deadline:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW) if any(statuses) else deadline
                time.sleep(0.05)
        finally:
            for child in children:
                child.kill()
                child.wait()
    return next((status if status > 0 else 1 for status in statuses if status), 0)
