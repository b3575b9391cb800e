"""Makes a tool fail for a while at random moments of a tiny run, and checks that the run ends as an unbroken one."""

import json
import random

import torch

import toolrl
from tests.support import tiny
from tests.training.test_run import weights

# Time is counted in calls, so that a seed puts an outage in the same phase on any machine.
TOOL = '''
import json, os, pathlib, sqlite3

HERE = pathlib.Path(__file__).parent

def calculator(expression: str) -> int:
    """Evaluate an arithmetic expression."""
    with (HERE / "calls").open("ab", buffering=0) as file:
        file.write(b".")
        number = file.tell()
    for start, end, error in json.loads((HERE / "outages.json").read_text()):
        if start <= number < end:
            raise eval(error)("database is locked")
    return sum(map(int, expression.split("+")))
'''
ERRORS = ("ConnectionRefusedError", "sqlite3.OperationalError", "RuntimeError")
FOR_GOOD = 10**9


def broken_runs(project, runs, moments, seed=0):
    """Returns how each ended: `waited` or `resumed`. Every fourth has an outage that outlasts its patience."""
    project.write("tools.py", TOOL)
    reference = [{"name": "calculator", "arguments": {"expression": "2+2"}}]
    rows = [{"prompt": tiny.question(n), "answer": 4, "reference": reference} for n in range(24)]
    project.base["env"] |= {
        "tasks": project.tasks(rows) | {"reference": "reference"},
        "tools": ["tools.py:calculator"],
        "examples": [{"prompt": "Add.", "calls": reference, "answer": "4"}],
    }
    project.base["train"] |= {"steps": 3, "group_size": 4, "patience": 60}
    project.base |= {"warm_start": {"epochs": 1, "learning_rate": 1e-4}, "eval": {"every": 2}}

    def train(name, outages, resume=False, **sections):
        project.write("calls", "")
        project.write("outages.json", json.dumps(outages))
        return project.train(name, resume, **sections)

    whole = train("whole", [])
    calls = (project.folder / "calls").stat().st_size
    rng, ends = random.Random(seed), []
    for number in range(runs):
        # The first call is the example's, before which nothing is known to work.
        starts = sorted(rng.sample(range(2, calls + 1), moments))
        outages = [
            (start, start + rng.randint(1, 5), rng.choice(ERRORS[:1] if number % 2 else ERRORS)) for start in starts
        ]
        try:
            if number % 4 == 3:
                result = train(f"run-{number}", [(starts[-1], FOR_GOOD, rng.choice(ERRORS))], train={"patience": 0.3})
            else:
                result = train(f"run-{number}", outages)
            ends.append("waited")
        except toolrl.WorkError:
            result = train(f"run-{number}", outages[:-1], resume=True)
            ends.append("resumed")
        torch.testing.assert_close(weights(result.run / "last"), weights(whole.run / "last"), atol=0, rtol=0)
        for phase in ("before", "warm_start", "after"):
            assert getattr(result, phase).metrics == getattr(whole, phase).metrics, (number, phase, outages)
        assert result.best_step == whole.best_step
    return ends
