"""Two CPU processes, joined by gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.servers import free_port
from tests.support.training import make_learner
from tests.training.test_learner import by_hand, make_batch
from toolrl.distributed.fsdp import full_tensor, shard
from toolrl.distributed.process_group import ProcessGroup
from toolrl.training import learner as learner_module
from toolrl.training.batch import TrainingBatch
from toolrl.training.micro_batches import plan_passes

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def same_gradient(folder):
    """What each of the two processes runs."""
    ranks, real_share = ProcessGroup.join(), learner_module.split_across_ranks
    for sharded, changes in [(False, {}), (False, {"kind": "bloom", "head_dim": None}), (True, {})]:
        for first, count in [(None, 9), (4, 5), (4, 4), (0, 4)]:
            model = tiny.model(**changes)
            rows = make_batch(model, gap=0.01).samples[:count]
            _, expected = by_hand(model, batch := TrainingBatch(rows, 100))

            def by_force(rows, processes, budget, shared, first=first):
                return [plan_passes(own, budget, shared) for own in (rows[:first], rows[first:])]

            learner_module.split_across_ranks = real_share if first is None else by_force
            learner = make_learner(model, tiny.tokenizer(), folder, ranks=ranks, micro_batch_tokens=64)
            if sharded:
                shard(model, "cpu", ranks.size)
            learner.model_wrapped = model if sharded else learner.accelerator.prepare(model)
            learner.backward(batch)
            found = torch.cat([full_tensor(each.grad).flatten() for each in model.parameters()])
            assert expected.norm() > 0.01
            torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def launched(launcher, *arguments, cwd):
    command = [sys.executable, "-m", *launcher, *map(str, arguments)]
    variables = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[2])}
    ended = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return ended.stdout


@pytest.mark.slow
def test_uneven_rows_and_a_rank_with_none_give_the_one_process_gradient(tmp_path):
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    launched(torchrun, "-m", "tests.training.test_processes", tmp_path, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("rank-*")) == ["rank-0", "rank-1"]


@pytest.mark.slow
def test_a_tool_error_on_one_rank_is_counted_once_and_hangs_nothing(sums):
    sums.write(
        "tools.py",
        '''
        import os
        def calculator(expression: str) -> int:
            """Evaluate an arithmetic expression."""
            return eval(expression) // (os.environ["RANK"] == "0")
        ''',
    )
    recipe = sums.recipe(env={"tools": ["tools.py:calculator"]}, train={"guidance": False}, eval={"tasks": 2})
    ended = sums.run("train", recipe, "--out", "run", "--processes", 2, "--json")
    assert ended.returncode == 0, ended.stderr[-6000:]
    assert json.loads(ended.stdout)["after"]["tasks"] == 2 and [line["step"] for line in sums.metrics()] == [1, 2]
    failed = ["ZeroDivision" in json.dumps(episode) for episode in sums.episodes("step-1")]
    assert len(failed) == 12 and not any(failed[:6]) and any(failed[6:])
    assert 0 < sums.metrics()[0]["tool_error_rate"] < 1


@pytest.mark.slow
def test_fsdp2_trains_as_one_process_does_and_its_checkpoint_goes_on_in_one(sums):
    alone = sums.train("alone", train={"steps": 3, "learning_rate": 1e-4}).run
    recipe = sums.recipe(train={"sharding": "fsdp2", "learning_rate": 1e-4})
    ended = sums.run("train", recipe, "--out", "run", "--processes", 2)
    assert ended.returncode == 0 and "2, with FSDP2" in ended.stdout, ended.stderr[-6000:]
    run = sums.train(resume=True, train={"steps": 3, "learning_rate": 1e-4}).run
    base, ours, theirs = (
        torch.cat([each.flatten() for each in AutoModelForCausalLM.from_pretrained(folder).parameters()])
        for folder in (sums.base["model"]["name"], run / "final", alone / "final")
    )
    assert (ours - theirs).norm() < 0.02 * (theirs - base).norm()


if __name__ == "__main__":
    same_gradient(Path(sys.argv[1]))
    (Path(sys.argv[1]) / f"rank-{os.environ['RANK']}").touch()
