import os
import subprocess
import sys

from toolrl.distributed.process_group import RENDEZVOUS

# A gloo thread is left with the last reference to a tensor, and can't get the GIL to free it before the exit.
ENDS_ON_A_COLLECTIVE = """
import sys, time, torch
from toolrl.distributed.process_group import ProcessGroup

ranks, held_as_by_ddp = ProcessGroup.join(), torch.distributed.group.WORLD
ranks.all_gather(lambda: None)
sys.setswitchinterval(5)
torch.distributed.all_reduce(torch.ones(4), async_op=True)
until = time.monotonic() + 0.2
while time.monotonic() < until:
    pass
"""


def test_processes_that_end_straight_after_a_collective_exit_cleanly(tmp_path):
    shared = {"WORLD_SIZE": "2", RENDEZVOUS: f"file://{tmp_path}/meeting", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", ENDS_ON_A_COLLECTIVE]
    processes = [subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
