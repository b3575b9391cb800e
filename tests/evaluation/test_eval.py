"""`eval` against a served model whose behaviour is known exactly, and against weights."""

import json
import re
import shutil
import time

import pytest

import toolrl
from tests.support.recipes import Listener
from tests.support.servers import completion, web_server
from toolrl import Episode, Evaluation, Task


def solver(wrong_from=99, by_heart=False):
    def answer(request, number):
        if request.method == "GET":
            return {"data": [{"id": "solver"}]}
        messages = request.body["messages"]
        n = int(re.search(r"\d+", messages[0]["content"])[0])
        if messages[-1]["role"] == "tool":
            assert messages[-1]["tool_call_id"] == messages[-2]["tool_calls"][0]["id"]
            assert json.loads(messages[-2]["tool_calls"][0]["function"]["arguments"])
            return completion(str(n + 4) if by_heart else messages[-1]["content"])
        return completion(None, ("calculator", json.dumps({"expression": f"{n}+{4 + (n >= wrong_from)}"})))

    return answer


@pytest.fixture
def recipe(project):
    return project.recipe(env={"eval_tasks": project.base["env"]["tasks"]})


def test_a_served_model_is_measured_through_faults(recipe):
    def flaky(request, number):
        time.sleep(1 if number == 2 else 0)
        return {1: (429, {}, ""), 3: "<html>", 4: {"choices": []}, 5: (503, {}, "")}.get(number) or solver(18)(
            request, 0
        )

    with web_server(flaky) as (url, _):
        result = toolrl.evaluate(toolrl.Endpoint(url=url, timeout=0.5), recipe)
    assert (result.metrics["accuracy"].mean, result.metrics["call_rate"].mean) == (0.75, 1)
    assert "unscored_rate" not in result.metrics and result.provenance["model"] == "served: solver"


@pytest.mark.parametrize("reply", [completion(None, ("calculator", "{broken")), completion('<tool_call>{"name": 7')])
def test_a_call_that_the_server_garbles_is_malformed_and_no_answer(recipe, reply):
    with web_server(lambda *_: reply) as (url, _):
        result = toolrl.evaluate(toolrl.Endpoint(url=url, model="m"), recipe, overrides=["env.max_turns=2"])
    assert (result.metrics["malformed_rate"].mean, result.stop_reasons) == (1, {"max_turns": 20})


@pytest.mark.parametrize(("by_heart", "ablated"), [(False, 0), (True, 1)])
def test_reliance_tells_using_a_tool_from_only_calling_it(recipe, by_heart, ablated):
    with web_server(solver(by_heart=by_heart)) as (url, seen):
        metrics = toolrl.evaluate(url, recipe, reliance=True).metrics
    names = ("accuracy", "accuracy_without_tools", "accuracy_with_corrupted_results")
    assert [metrics[name].mean for name in names] == [1, ablated, ablated]
    assert sum("tools" not in request.body for request in seen[1:]) == 40


@pytest.mark.slow
def test_against_pairs_by_task_and_bounds_set_the_exit_status(project, recipe):
    with web_server(solver()) as (good, _), web_server(solver(13)) as (poor, _):
        ended = project.run("eval", good, "--against", poor, "--recipe", recipe, "--json", "--min", "difference.low=0")
        saved = project.run("eval", poor, "--recipe", recipe, "--json", "--min", "accuracy=0.9")
        fewer = toolrl.evaluate(good, recipe, overrides=["eval.tasks=5"])
        hotter = toolrl.evaluate(good, recipe, overrides=["eval.temperature=1"])
    found = json.loads(ended.stdout)
    assert (ended.returncode, found["difference"]["mean"], found["flipped"]["lost"]) == (0, 0.5, [])
    assert [flip["prompt"] for flip in found["flipped"]["gained"]] == [f"What is {n} plus 4?" for n in range(13, 23)]
    assert saved.returncode == 1 and "accuracy is 0.5, under 0.9" in saved.stderr

    poor, listener = project.write("poor.json", saved.stdout), Listener()
    with pytest.raises(toolrl.InputError, match="differ in their tasks"):
        toolrl.compare(project.write("fewer.json", json.dumps(fewer.to_json())), poor)
    assert toolrl.compare(project.write("hot.json", json.dumps(hotter.to_json())), poor, observer=listener).unlike == [
        "sampling"
    ]
    assert "sampling" in listener.warnings[0]
    assert "A is better" in project.run("eval", "hot.json", "--against", "poor.json").stdout
    assert project.run("eval", "poor.json", "--min", "acuracy=1").returncode == 2


def test_a_result_is_hashed_by_content(sums, tmp_path):
    sums.write("check.py", "def right(answer):\n    return answer == '4'")
    result = sums.train(env={"check": "check.py:right"})
    before, after = result.before.provenance, result.after.provenance
    assert [key for key in before if before[key] != after[key]] == ["model"]
    assert toolrl.evaluate(result.run).provenance == after
    moved = shutil.copytree(sums.folder, tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert toolrl.evaluate(moved / "run/final", moved / "config.yaml").provenance == after
    sums.write("check.py", "def right(answer):\n    return True")
    assert [key for key, value in toolrl.evaluate(result.run).provenance.items() if value != after[key]] == ["check"]


def test_pass_at_k_and_pass_to_the_k_by_hand():
    verdicts = [[True, True, False, False], [True] * 4]
    result = Evaluation.of([Episode(Task(n, []), correct=each) for n, row in enumerate(verdicts) for each in row])
    found = {name: estimate.mean for name, estimate in result.metrics.items() if name.startswith("pass")}
    expected = {"pass@1": 0.75, "pass@2": 11 / 12, "pass@4": 1, "pass^1": 0.75, "pass^2": 7 / 12, "pass^4": 0.5}
    assert found == pytest.approx(expected)


def test_a_strict_provider_gets_what_it_asks_for_and_no_other_server_gets_its_key(project, recipe, monkeypatch):
    def strict(request, number):
        if "max_tokens" in request.body:
            return 400, {}, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        ids = [call["id"] for each in request.body["messages"] for call in each.get("tool_calls", ())]
        assert len(set(ids)) == len(ids) and request.body["max_completion_tokens"]
        return solver()(request, 0) if len(ids) == 2 else completion(None, ("calculator", '{"expression": "3+4"}'))

    monkeypatch.setenv("KEY", "sesame")
    with web_server(strict) as (first, _), web_server(solver()) as (second, seen):
        options = "--recipe", recipe, "--json", "--model", "big", "--api-key-env", "KEY"
        found = json.loads(project.run("eval", first, "--against", second, *options).stdout)
    assert found["stop_reasons"] == {"answered": 20} and not any("Authorization" in each.headers for each in seen)


def test_a_refusal_is_no_wrong_answer_and_shows_no_part_of_a_key(recipe, monkeypatch):
    monkeypatch.setenv("KEY", "k" * 100)
    refusal = 400, {}, f"string too long{' ' * 250}{'k' * 100}"
    with web_server(lambda *_: refusal) as (url, _), pytest.raises(toolrl.WorkError, match=r"too long +\$\{KEY}"):
        toolrl.evaluate(toolrl.Endpoint(url=url, model="m", api_key="${KEY}"), recipe)


def measured(recipe, answer):
    with web_server(answer) as (url, seen):
        return toolrl.evaluate(toolrl.Endpoint(url=url, model="m", retries=0), recipe), seen


@pytest.mark.parametrize(
    ("status", "error", "reason"),
    [
        (400, {"type": "exceed_context_size_error", "message": "It exceeds the available size."}, "context_full"),
        (400, {"message": "Trop long."}, "context_full"),
        (500, {"message": "Failed to parse input."}, "env_crashed"),
    ],
)
def test_a_request_that_is_too_much_for_the_server_is_wrong_and_not_left_out(recipe, status, error, reason):
    def answer(request, number):
        asked = request.body["messages"][0]["content"]
        if "?" not in asked:
            return completion("Yes.")
        return (status, {}, {"error": error}) if re.search(r"\b1\d plus", asked) else solver()(request, number)

    result, _ = measured(recipe, answer)
    assert result.metrics["accuracy"].mean == 0.5 and result.stop_reasons[reason] == 10


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {}, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'}}]),
        (422, {}, {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]}),
    ],
)
def test_a_server_that_takes_no_seed_and_signs_its_calls_is_measured(recipe, refusal):
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}

    def answer(request, number):
        sent = [call for message in request.body["messages"] for call in message.get("tool_calls", ())]
        if "seed" in request.body or any(call | signature != call for call in sent):
            return refusal
        reply = solver()(request, number)
        for call in reply["choices"][0]["message"]["tool_calls"] or ():
            call |= signature
        return reply

    assert measured(recipe, answer)[0].metrics["accuracy"].mean == 1
