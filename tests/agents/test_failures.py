"""An agent that fails costs only its own episode, and whose fault that was decides what is learned."""

import json
import sys

import psutil
import pytest

import toolrl
from tests.support.agents import with_agent
from tests.support.recipes import call

FAULTS = """
def run(prompt):
    if "4 plus" in prompt:
        return solve(prompt)
    open("pid", "w").write(str(os.getpid()))
    {fault}

if __name__ == "__main__":
    print(run(sys.argv[1]))
"""
ASK = "ask([user(prompt)])"
KINDS = {"function": {}, "command": {"command": ["python", "agent.py", "{prompt}"]}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fault", "stop", "is_scored", "named"),
    [
        ("time.sleep(60)", "env_failed", False, "hung for 1.5 s"),
        ("1 / 0", "env_failed", False, "ZeroDivisionError"),
        ("return '7'", "env_failed", False, "never called the endpoint"),
        ("ask([user(prompt)], key='stolen')", "env_failed", False, "not the key of a live episode"),
        (f"{ASK}; ask([user(prompt)], n=2)", "env_failed", False, "can't honour `n`"),
        (f"{ASK}; raise ConnectionRefusedError('db')", "env_failed", False, "is away"),
        (f"{ASK}; time.sleep(60)", "env_crashed", True, "hung for 1.5 s"),
        (f"{ASK}; 1 / 0", "env_crashed", True, "ZeroDivisionError"),
        (f"{ASK}; os._exit(3)", "env_crashed", True, "agent failed"),
        (f"{ASK}; ask([user('x' * 5_000_000)])", "context_full", True, "context_full"),
        (f"while True: {ASK}", "max_turns", True, "max_turns"),
        ("while True: send([user(prompt)]).getresponse()", "max_turns", True, "max_turns"),
    ],
)
def test_it_is_stopped_and_named(project, kind, fault, stop, is_scored, named):
    with_agent(project, FAULTS.format(fault=fault), workers=1, timeout=1.5, **KINDS[kind])
    lines = [{"task": 0, "replies": ["7"] * 9}, {"task": 1, "replies": [call("calculator", expression="4+4"), "8"]}]
    failed, next_one = toolrl.play(project.recipe(), project.write("s.jsonl", "\n".join(map(json.dumps, lines))))
    assert (failed.stop_reason, failed.correct) == (stop, False if is_scored else None)
    assert named in (failed.failure if is_scored else failed.unscored) and failed.outage == (named == "is away")
    assert next_one.correct and not psutil.pid_exists(int((project.folder / "pid").read_text()))


def test_a_loop_scores_zero_though_its_grader_needs_a_state_that_never_came(project):
    project.write("rewards.py", "def done(state):\n    return state['done']")
    env = {"check": "env_score", "rewards": {"outcome": ["rewards.py:done"], "turn": ["call_ok"]}, "max_turns": 2}
    (episode,) = with_agent(project).play([call("calculator", expression="1")] * 3, env=env)
    assert (episode.unscored, episode.correct, episode.total_reward) == (None, False, 1.0)


def test_a_broken_call_that_the_agent_passes_on_is_no_answer(project):
    (episode,) = with_agent(project).play(['<tool_call>{"name": 7'], env={"check": "number"})
    assert episode.turns[0].malformed and episode.answer is None and episode.correct is False


def test_a_worker_imports_once_and_outlives_a_crash_and_a_loop(project):
    source = """
    import asyncio
    open("imports", "a").write("x")
    loops = set()

    async def run(prompt):
        loops.add(asyncio.get_running_loop())
        return {"answer": solve(prompt), "state": len(loops)}
    """
    replies = [call("calculator", expression="?")], [call("calculator", expression="1")] * 5, ["7"]
    episodes = with_agent(project, source, workers=1).play(*replies)
    assert [each.stop_reason for each in episodes] == ["env_crashed", "max_turns", "answered"]
    assert (project.folder / "imports").read_text() == "x" and episodes[-1].state == 1


def test_an_agent_that_cant_start_on_any_task_stops_the_run_before_it_loads_weights(project):
    with_agent(project, "def run(prompt):\n    raise KeyError('SETTING')")
    assert [(f.code, f.level) for f in toolrl.dry_run(project.recipe()).findings] == [("agent_failed", "error")]
    with pytest.raises(toolrl.InputError, match="SETTING"):
        project.train()


@pytest.mark.parametrize(
    ("source", "agent", "env", "named"),
    [
        ("import nowhere", {}, {}, "No module named 'nowhere'"),
        ("run = TOOLS", {}, {}, "expected a function"),
        ("def run(prompt, anwser): ...", {}, {}, "asks for `anwser`.*`answer`"),
        ("", {"command": "no-such-program"}, {}, "no such program"),
        ("", {"command": ["python", "agent.py", "{promt}"]}, {}, "Did you mean `prompt`"),
        ("", {}, {"tools": ["calculator"]}, "runs its own tools"),
        ("", {}, {"system": "Be brief."}, "its own prompt"),
        ("", {"ref": None}, {}, "exactly one of"),
    ],
)
def test_a_wrong_recipe_names_its_cause(project, source, agent, env, named):
    with pytest.raises(toolrl.InputError, match=named):
        with_agent(project, source, **agent).play(["7"], env=env)


def test_a_prompt_reaches_a_command_as_text(project):
    prompt = "$(touch hit); `touch hit` {answer} ${HOME} 'é'"
    tasks = project.tasks([{"prompt": prompt, "answer": 1}, {"prompt": "b", "answer": 2}])
    source = "ask([user('hi')]); print('log'); print(json.dumps({'state': sys.argv[1:] or sys.stdin.read()}))"
    for words, state in (["--q={prompt}", "{answer}"], [f"--q={prompt}", "1"]), ([], prompt):
        with_agent(project, source, command=[sys.executable, "agent.py", *words])
        assert project.play(["7"], env={"tasks": tasks})[0].state == state
    assert not (project.folder / "hit").exists()


@pytest.mark.parametrize("prompt", ["--log=notes.txt", "-3+7?", "-h"])
def test_a_prompt_never_becomes_an_option_of_the_command(project, prompt):
    source = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("--log", type=argparse.FileType("w"))
    text = parser.parse_args().prompt
    ask([user(text)])
    print(text)
    """
    with_agent(project, source, command=["python", "agent.py", "{prompt}"])
    notes = project.write("notes.txt", "Keep.")
    tasks = project.tasks([{"prompt": each, "answer": 1} for each in (prompt, "b", "c")])
    (episode,) = project.play(["1"], env={"tasks": tasks})
    assert (episode.answer, notes.read_text()) == (prompt, "Keep.")


def test_an_agent_that_caches_the_models_replies_is_stopped_at_once_and_named(sums):
    source = """
    import shelve
    def run(prompt):
        with shelve.open("cache") as cache:
            if prompt not in cache:
                cache[prompt] = solve(prompt)
            return cache[prompt]
    """
    with_agent(sums, source, workers=1)
    with pytest.raises(toolrl.InputError, match="cache=False"):
        sums.train("uncached")
    sums.base["env"]["examples"] = [{"prompt": "Say 4.", "answer": "4"}]
    sums.base["env"]["tasks"] = sums.tasks([{"prompt": f"New {n}", "answer": 4} for n in range(9)])
    assert not toolrl.dry_run(sums.recipe()).has("error")
    with pytest.raises(toolrl.InputError, match="cache=False"):
        sums.train()
    assert not (sums.folder / "run").exists()


def test_results_are_read_by_schema_and_shown_in_the_order_of_their_calls(project):
    source = """
    def run(prompt):
        messages = [user(prompt), reply := ask([user(prompt)], temperature=0)]
        calls = [*enumerate(reply.get("tool_calls") or ())][::-1]
        said = [{"role": "tool", "tool_call_id": c["id"], "content": f"R{n}"} for n, c in calls]
        return ask(messages + said)["content"]
    """
    (episode,) = with_agent(project, source).play(
        [call("calculator", expression="1") + call("calculator", expression=2), "7"]
    )
    assert [each["content"] for each in episode.turns[1].request.messages[2:]] == ["R0", "R1"]
    assert [each.succeeded for each in episode.tool_calls] == [True, False]
    assert any("The agent sets temperature." in each.message for each in toolrl.dry_run(project.recipe()).findings)
