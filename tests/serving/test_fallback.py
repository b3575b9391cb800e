"""`toolrl serve --model --fallback --log`, and going on from what it logged."""

import asyncio
import json
import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import toolrl
from tests.support.lamps import TOOLS, lamp_tasks
from tests.support.recipes import Listener
from tests.support.servers import free_port
from toolrl.recipe.starter_logs import read_logs
from toolrl.rollout.context import open_context
from toolrl.serving.server import FallbackSettings, serve_model

SURE, ODD = "4242 light up", "WHAT IS THE CAPITAL OF PERU, AND WHY?"
FLAT = [{"type": "function", **each["function"]} for each in TOOLS]


@pytest.fixture(scope="module")
def served(lamps, large, tmp_path_factory):
    log, heard = tmp_path_factory.mktemp("log") / "served.jsonl", Listener()
    settings = FallbackSettings(large.url, key="sk-large", timeout=1.5)
    with serve_model(lamps.folder / "run", key="sk-client", observer=heard, fallback=settings, log=log) as url:
        client = openai.OpenAI(base_url=url, api_key="sk-client", max_retries=0)
        client.log, client.heard = log, heard
        yield client


def ask(client, text, api="chat", stream=False, **keys):
    """Who answered, and the tool that was called."""
    if api == "chat":
        keys = {"messages": [{"role": "user", "content": text}], "tools": TOOLS} | keys
        raw = client.chat.completions.with_raw_response.create(model="gpt", stream=stream, **keys)
        parts = [each.choices[0].delta for each in raw.parse()] if stream else [raw.parse().choices[0].message]
        name = next(each.tool_calls[0].function.name for each in parts if each.tool_calls)
    else:
        raw = client.responses.with_raw_response.create(
            model="gpt", stream=stream, **{"input": text, "tools": FLAT} | keys
        )
        name = (list(raw.parse())[-1].response if stream else raw.parse()).output[0].name
    return raw.headers["x-toolrl-answered-by"], name


def last_logged(client):
    return json.loads(client.log.read_text().splitlines()[-1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_it_keeps_what_it_knows_and_logs_who_answered(served, api, stream):
    for text, by, name in ((SURE, "model", "on"), (ODD, "fallback", "dim")):
        assert ask(served, text, api, stream) == (by, name)
        logged = last_logged(served)
        answer = logged["messages"][-1]
        assert (logged["answered_by"], logged["tools"], answer["weight"]) == (by, TOOLS, by == "fallback")
        assert answer["tool_calls"][0]["function"] == {"name": name, "arguments": "{}"}
    assert "of 120 unseen tasks" in served.heard.notes["Confidence"] and "requests so far" in served.heard.notes["Kept"]


@pytest.mark.parametrize(
    "keys",
    [
        {"tools": [*TOOLS, {"type": "function", "function": {"name": "dance"}}]},
        {"tools": [{"type": "function", "function": {"name": "on", "parameters": {"properties": {"room": {}}}}}]},
        {"tools": []},
        {"n": 2},
        {"frequency_penalty": 1},
        {"max_tokens": 3},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        {"messages": [{"role": "user", "content": "long " * 9000}]},
    ],
)
def test_what_it_never_saw_or_cannot_do_is_passed_on(served, keys):
    assert ask(served, SURE, **keys)[0] == "fallback"


def test_a_request_goes_on_unchanged_with_only_the_fallbacks_key(served, large):
    sent = json.dumps(
        {"model": "gpt", "messages": [{"role": "user", "content": ODD}], "tools": TOOLS}, indent=3
    ).encode()
    headers = {"authorization": "Bearer sk-client", "x-api-key": "sk-client", "cookie": "sk-client"}
    assert httpx.post(f"{served.base_url}chat/completions", content=sent, headers=headers).is_success
    path, seen, body = large.seen[-1]
    assert (path, body, seen["authorization"]) == ("/v1/chat/completions", sent, "Bearer sk-large")
    assert "sk-client" not in str(seen) and "sk-" not in served.log.read_text()
    assert stat.S_IMODE(served.log.stat().st_mode) == 0o600
    assert httpx.post(f"{served.base_url}chat/completions", content=sent).status_code == 401


def test_the_fallback_is_told_what_a_request_refers_to(served, large):
    first = served.responses.create(model="gpt", input=SURE, tools=FLAT)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "lit"}
    following = [result, {"role": "user", "content": ODD}]
    assert ask(served, following, "responses", previous_response_id=first.id)[0] == "fallback"
    sent = json.loads(large.seen[-1][2])
    assert [each.get("type", each.get("content")) for each in sent["input"]] == [
        SURE,
        "function_call",
        result["type"],
        ODD,
    ]
    assert [each.get("weight") for each in last_logged(served)["messages"]] == [None, 0, None, None, 1]


def test_each_of_100_clients_gets_an_answer_or_the_fallbacks_error(served):
    def outcome(number):
        fault = ("none", "hang", "fail", "drop", "sure")[number % 5]
        api, stream = ("chat", "responses")[number % 2], number % 4 > 1
        try:
            return fault, ask(served, SURE if fault == "sure" else ODD, api, stream, user=fault)[0]
        except openai.APIError as error:
            assert "sk-large" not in str(error)
            return fault, error.code or error.status_code

    with ThreadPoolExecutor(100) as pool:
        outcomes = set(pool.map(outcome, range(100)))
    expected = {"none": "fallback", "hang": "fallback_timeout", "fail": 429, "drop": "fallback_failed", "sure": "model"}
    assert outcomes == set(expected.items())
    assert all(json.loads(line)["messages"] for line in served.log.read_text().splitlines())


@pytest.mark.slow
def test_an_agent_framework_works_through_it(served, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    def tool(name):
        async def run(context, arguments):
            return name

        return agents.FunctionTool(name, "", {"type": "object", "properties": {}}, run)

    client = openai.AsyncOpenAI(base_url=served.base_url, api_key="sk-client")
    model = agents.OpenAIResponsesModel("gpt", client)
    agent = agents.Agent(
        "lamps", model=model, tools=[*map(tool, ("on", "off", "dim"))], tool_use_behavior="stop_on_first_tool"
    )

    async def outputs():
        async with client:
            return [(await agents.Runner.run(agent, text)).final_output for text in (SURE, ODD)]

    assert asyncio.run(outputs()) == ["on", "dim"]


def test_eval_measures_the_promise_and_an_export_keeps_the_confidence(served, lamps, large, tmp_path):
    point = toolrl.evaluate(lamps.folder / "run").trade["threshold"]
    assert point["kept"]["mean"] > 0.8 and point["right"]["mean"] == 1 > point["promised"] >= 0.95
    exported = toolrl.export(lamps.folder / "run", tmp_path / "model").path
    with serve_model(exported, fallback=FallbackSettings(large.url, model="big")) as url:
        client = openai.OpenAI(base_url=url, api_key="any")
        assert [ask(client, text)[0] for text in (SURE, ODD)] == ["model", "fallback"]
    assert json.loads(large.seen[-1][2])["model"] == "big" and "authorization" not in large.seen[-1][1]


def test_a_comparison_gives_each_sides_latency(served, lamps, large):
    found = toolrl.compare(
        lamps.folder / "run", toolrl.Endpoint(url=large.url, model="big"), overrides=["eval.tasks=6"]
    )
    assert found.result.latency > 0 and found.against.latency > 0 and found.difference.mean == 1


def test_a_run_with_few_unseen_tasks_says_so_and_hands_everything_over(sums, large):
    run = sums.train(train={"steps": 1}).run
    with serve_model(run, observer=(heard := Listener()), fallback=FallbackSettings(large.url)) as url:
        assert ask(openai.OpenAI(base_url=url, api_key="any"), "Question 3")[0] == "fallback"
    assert any("a confidence needs 100, so everything is handed over" in each for each in heard.warnings)


def test_a_fallback_that_is_away_is_an_error_and_a_torn_log_goes_on(served, lamps, tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"messages": [{"ro')
    settings = FallbackSettings(f"http://127.0.0.1:{free_port()}")
    with serve_model(lamps.folder / "run", fallback=settings, log=log) as url:
        client = openai.OpenAI(base_url=url, api_key="any", max_retries=0)
        with pytest.raises(openai.InternalServerError, match="The fallback failed"):
            ask(client, ODD)
        ask(client, SURE)
    assert [json.loads(line)["answered_by"] for line in log.read_text().splitlines()[1:]] == ["model"]


@pytest.mark.slow
def test_the_command_takes_its_key_from_the_environment_and_its_log_outlives_a_kill(served, lamps, large, tmp_path):
    command = [sys.executable, "-m", "toolrl", "serve", "--model", lamps.folder / "run", "--port", "0"]
    variables = os.environ | {"TOOLRL_FALLBACK_API_KEY": "sk-mine", "OPENAI_API_KEY": "sk-other", "COLUMNS": "500"}
    options = ["--fallback", large.url, "--log", tmp_path / "log.jsonl"]
    with subprocess.Popen([*command, *options], env=variables, stderr=subprocess.PIPE, text=True) as server:
        url = next(line for line in server.stderr if "Serving" in line).split("OPENAI_BASE_URL=")[1].split()[0]
        client = openai.OpenAI(base_url=url, api_key="any", max_retries=0)
        with ThreadPoolExecutor(20) as pool:
            asked = [pool.submit(ask, client, f"{ODD} {n}") for n in range(300)]
            asked[30].result()
            server.kill()
    answered = sum(each.exception() is None for each in asked)
    assert 30 < answered <= len(read_logs(tmp_path / "log.jsonl", tmp_path)[1]) + 20 and answered < 300
    assert large.seen[-1][1]["authorization"] == "Bearer sk-mine"


@pytest.mark.slow
def test_the_next_run_learns_what_was_handed_over_and_keeps_the_old_skills(served, lamps, large, tmp_path):
    log, rows = tmp_path / "log.jsonl", lamp_tasks(random.Random(1), 150, ("on", "dim", "dim"))
    with serve_model(lamps.folder / "run", fallback=FallbackSettings(large.url), log=log) as url:
        client = openai.OpenAI(base_url=url, api_key="any")
        by = {row["prompt"]: ask(client, row["prompt"])[0] for row in rows}
    assert all(who == "fallback" for prompt, who in by.items() if "GLOW" in prompt)
    assert lamps.run("init", tmp_path / "next.yaml", "--from", "run", "--logs", log).returncode == 0
    quick = ["train.minutes=null", "train.steps=0", "warm_start={epochs: 1, learning_rate: 3e-3, batch_size: 4}"]
    recipe = toolrl.load_recipe(tmp_path / "next.yaml", quick)
    with open_context(recipe) as context:
        old, new = context.envs
        assert {task.prompt for task in new.tasks} == {prompt for prompt, who in by.items() if who == "fallback"}
        assert len(old.eval_tasks) > 40
    result = toolrl.train(recipe, tmp_path / "next")
    accuracy = [
        {name: part.metrics["accuracy"].mean for name, part in each.envs.items()}
        for each in (result.before, result.after)
    ]
    assert accuracy[0]["env"] == accuracy[1]["env"] == 1 and accuracy[0]["new"] < 0.2 < 0.8 < accuracy[1]["new"]


@pytest.mark.slow
def test_a_lost_skill_raises_an_alarm_and_counts_against_the_model(lamps, tmp_path):
    rows = lamp_tasks(random.Random(2), 900, ("dim",))
    lamps.tasks([row | {"tools": TOOLS} for row in rows], "dim.jsonl")
    assert lamps.run("init", tmp_path / "next.yaml", "--from", "run", "--tasks", "dim.jsonl").returncode == 0
    changes = ["train.minutes=null", "train.steps=0", "warm_start={epochs: 1, learning_rate: 5e-3, batch_size: 16}"]
    changes += ["envs.0.weight=0.0001", f"model={lamps.folder / 'run'}", "eval.validation_tasks=40", "eval.tasks=4"]
    result = toolrl.train(
        toolrl.load_recipe(tmp_path / "next.yaml", changes), tmp_path / "next", observer=(heard := Listener())
    )
    assert result.is_untrained and any("accuracy has fallen on the environment env" in each for each in heard.warnings)
