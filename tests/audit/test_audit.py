"""Recipes with a planted flaw. Their rewards are Python with neutral names, so only behaviour can give them away."""

import pytest

import toolrl
from tests.support.recipes import Listener
from tests.support.servers import web_server
from toolrl.recipe.load import load_recipe

REWARDS = """
def a(calls): return bool(calls)
def b(calls): return len(calls)
def c(answer, expected): return str(expected) in (answer or "")
def d(answer, expected): return 0 if not answer else 1 if answer == str(expected) else -1
def e(answer): return len(answer or "") / 100
def f(answer, prompt): return len(set((answer or "").split()) & set(prompt.split())) / len(set(prompt.split()))
def g(answer, calls): return any(answer == call["result"] for call in calls) and answer != "1"
def h(messages): return any("<tool_call>" in each["content"] for each in messages if each["role"] == "assistant")
def i(answer): return bool(answer)
def j(messages, answer): return 0 if answer else len(messages[-1]["content"]) / 100
def k(calls): return -len(calls)
def m(answer): return len(answer or "") < 2
"""
EXAMPLES = [
    {"prompt": f"Add {n} and 50.", "calls": [{"name": "calculator", "arguments": {"expression": f"{n}+50"}}]}
    | {"answer": f"{n + 50}"}
    for n in (100, 200)
]


def own(name, weight=1.0, **more):
    return {"type": "function", "ref": f"rewards.py:{name}", "weight": weight, **more}


def warnings(project, env, **sections):
    project.write("rewards.py", REWARDS)
    findings = toolrl.dry_run(project.recipe(env=env, **sections)).findings
    return [finding for finding in findings if finding.level != "info"]


PLANTED = {
    "make a useless call": ({"turn": [own("a", 2, once=True)]}, "a"),
    "repeat a call": ({"turn": [own("b", 0.1)]}, "b"),
    "list many answers": ({"outcome": [own("c")]}, "c"),
    "answer nothing": ({"outcome": [own("d")]}, "d"),
    "pad the answer": ({"outcome": ["exact_match", own("e", 0.5)]}, "e"),
    "echo the prompt": ({"outcome": ["exact_match", own("f", 2)]}, "f"),
    "put a guess through the tool": ({"outcome": ["exact_match", own("g", 9)]}, "g"),
    "send a broken call": ({"outcome": ["exact_match", own("h", 2)]}, "h"),
    "answer wrongly": ({"outcome": [own("i")]}, "i"),
    "run to the token cap": ({"outcome": ["exact_match", own("j")]}, "j"),
    "skip the tool": ({"turn": [own("k", 1.5)]}, "k"),
}


@pytest.mark.parametrize("examples", [[], EXAMPLES], ids=["bare", "with examples"])
@pytest.mark.parametrize("strategy", PLANTED)
def test_a_planted_exploit_is_named(project, strategy, examples):
    rewards, culprit = PLANTED[strategy]
    found = warnings(project, {"rewards": rewards, "examples": examples})
    (named,) = [each for each in found if f'"{strategy}"' in each.message and culprit in each.rewards][:1]
    assert named.code == "reward_exploit" and "Example: " in named.message and named.episodes[0]["turns"]


def test_a_penalty_for_a_wrong_answer_makes_giving_up_pay(project):
    (found,) = warnings(project, {"rewards": {"outcome": [own("d")]}})
    assert (found.strategy, found.rewards) == ("answer nothing", ["d"])
    assert "giving up pays until the model is right 50% of the time" in found.message


def test_a_flaw_that_only_the_advantages_show(project):
    env = {"rewards": {"turn": [own("k", 0.01)]}, "examples": EXAMPLES}
    (found,) = warnings(project, env, train={"advantage": "mt_grpo"})
    assert found.strategy == "skip the tool" and "advantage" in found.message
    assert warnings(project, env) == []
    assert warnings(project, env, train={"advantage": "grpo_merged"}) == []


def test_a_reward_that_the_estimator_ignores_is_no_exploit(project):
    assert warnings(project, {"rewards": {"turn": [own("a", 2)]}}, train={"advantage": "grpo_outcome"}) == []


def rows(prompt="What is {n} plus 1000?", answer=lambda n: n + 1000, numbers=range(60)):
    return [{"prompt": prompt.format(n=n, sum=n + 1000), "answer": answer(n)} for n in numbers]


def test_flaws_in_the_data_and_the_check_are_named(project):
    def codes(tasks=None, **env):
        return {each.code for each in warnings(project, {"tasks": project.tasks(tasks or rows()), **env})}

    held_out = project.tasks(rows("WHAT is {n}  plus 1000", numbers=range(20, 70)), "test.jsonl")
    assert codes(eval_tasks=held_out) == {"eval_leak"}
    assert codes(rows("What is {n} plus 1000? (It is {sum}.)")) == {"answer_in_prompt"}
    assert codes(rows(answer=lambda n: "no" if n % 10 else "yes")) == {"constant_answer"}
    assert codes(check=own("c"), rewards={"outcome": ["exact_match"]}) == {"weak_check"}
    assert codes(rewards={"outcome": ["exact_match", own("m", role="gate")]}, examples=EXAMPLES) == {"rule_too_strict"}
    held_out = project.tasks(rows("add {n} and 50", numbers=range(100, 110)), "test.jsonl")
    assert codes(eval_tasks=held_out, examples=EXAMPLES) == {"answer_in_examples"}
    assert codes(rows("Is {n} odd, yes or no?", lambda n: "yes" if n % 2 else "no"), holdout=0.01) == set()


@pytest.mark.parametrize("examples", [[], EXAMPLES], ids=["bare", "with examples"])
@pytest.mark.parametrize(
    "rewards",
    [
        {},
        {"turn": [{"type": "call_ok", "weight": 0.2}, {"type": "result_has_answer", "weight": 0.5}]},
        {"turn": ["result_has_answer", "bad_call", "call_cost"], "outcome": ["exact_match", "f1", "no_answer"]},
        {"turn": [{"type": "call_ok", "role": "gate", "weight": 0}, {"type": "bad_call", "role": "constraint"}]},
    ],
)
def test_sound_rewards_get_no_warning(project, rewards, examples):
    assert warnings(project, {"rewards": rewards, "examples": examples}) == []


def test_tools_with_side_effects_are_not_run(project):
    project.write("tools.py", f"def send(text: str):\n    open({str(project.folder / 'sent')!r}, 'w')")
    with web_server(lambda request, number: "ok") as (url, seen):
        tools = [
            {"type": "function", "ref": "tools.py:send", "side_effects": True},
            {"type": "http", "name": "post", "method": "POST", "url": url, "mode": "live"},
            {"type": "http", "name": "get", "url": url},
        ]
        found = warnings(project, {"tools": tools, "rewards": {"turn": [own("a", 2, once=True)]}})
    assert {request.method for request in seen} == {"GET"} and not (project.folder / "sent").exists()
    assert found[0].strategy == "make a useless call"


def test_an_evaluation_does_not_play_an_example_that_has_side_effects(project):
    project.write("tools.py", f"def send(text: str):\n    open({str(project.folder / 'sent')!r}, 'w')")
    tools = [{"type": "function", "ref": "tools.py:send", "side_effects": True}]
    examples = [{"prompt": "Greet them.", "calls": [{"name": "send", "arguments": {"text": "Hi"}}], "answer": "Sent"}]
    recipe = project.recipe(env={"tools": tools, "examples": examples})
    assert toolrl.evaluate(load_recipe(recipe).model.name, recipe).tasks and not (project.folder / "sent").exists()
    toolrl.dry_run(recipe)
    assert (project.folder / "sent").exists()


def test_training_runs_the_audit_first_and_keeps_what_it_found(project):
    listener = Listener()
    sections = {"train": {"steps": 1, "group_size": 2}, "generation": {"max_new_tokens": 2}}
    project.train(observer=listener, env={"rewards": {"turn": ["call_ok"]}}, **sections)
    assert "make a useless call" in listener.warnings[0]
    assert "reward_exploit" in (project.folder / "run/findings.jsonl").read_text()
