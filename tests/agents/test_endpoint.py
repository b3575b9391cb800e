"""`toolrl serve --model`, through the official client, which is made to check every field of what it gets."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import toolrl
from tests.support import tiny
from toolrl.chat.format import ChatFormat
from toolrl.engines.local.engine import LocalEngine
from toolrl.serving.server import serve_model

FUNCTION = tiny.CALCULATOR["function"]
FLAT = {"type": "function", **FUNCTION}
ASKED = [{"role": "user", "content": tiny.question(3)}]
CHOICE = {"type": "object", "properties": {"size": {"enum": ["s", "m"]}}, "required": ["size"]}
PICK = {"type": "function", "function": {"name": "pick", "parameters": CHOICE}}


class Verdict(BaseModel):
    fine: bool
    size: Literal["s", "m"]


def client_of(url, key="any"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def taught(caller):
    with serve_model(caller, overrides=["model.dtype=float32"]) as url:
        yield client_of(url)


@pytest.fixture(scope="module")
def random(plain_model):
    with serve_model(plain_model, overrides=["model.dtype=float32"]) as url:
        yield client_of(url)


def chat(client, streamed, **keys):
    if not streamed:
        return client.chat.completions.create(model="gpt", **keys)
    with client.chat.completions.stream(model="gpt", stream_options={"include_usage": True}, **keys) as stream:
        return stream.get_final_completion()


def respond(client, streamed, **keys):
    if not streamed:
        return client.responses.create(model="gpt", **keys)
    with client.responses.stream(model="gpt", **keys) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_completions_calls_and_answers(taught, streamed):
    first = chat(taught, streamed, messages=ASKED, tools=[tiny.CALCULATOR])
    message = first.choices[0].message
    (call,) = message.tool_calls
    result = {"2+2": "4", "2+3": "5"}[json.loads(call.function.arguments)["expression"]]
    assert first.choices[0].finish_reason == "tool_calls" and message.reasoning_content in ("add", "sum")
    history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second = chat(taught, streamed, messages=history, tools=[tiny.CALCULATOR])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (result, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1 > 100


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_calls_and_answers_however_its_history_comes_back(taught, streamed):
    first = respond(taught, streamed, input=tiny.question(3), tools=[FLAT])
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    result = {"2+2": "4", "2+3": "5"}[json.loads(first.output[1].arguments)["expression"]]
    output = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": result}
    ways = [
        {"input": [*ASKED, *first.output, output]},
        {"input": [*ASKED, first.output[1], output]},
        {"input": [*ASKED, *({"type": "item_reference", "id": item.id} for item in first.output), output]},
        {"input": [output], "previous_response_id": first.id},
    ]
    seconds = [respond(taught, streamed, tools=[FLAT], **way) for way in ways]
    assert {(each.output_text, each.usage.input_tokens) for each in seconds} == {
        (result, seconds[0].usage.input_tokens)
    }


def test_text_is_streamed_as_it_is_made_and_is_the_same_text(random):
    keys = {"model": "gpt", "messages": ASKED, "max_tokens": 60, "temperature": 1}
    counts = []
    for seed in range(8):
        whole = random.chat.completions.create(**keys, seed=seed).choices[0]
        chunks = [chunk.choices[0] for chunk in random.chat.completions.create(**keys, seed=seed, stream=True)]
        pieces = [chunk.delta.content for chunk in chunks if chunk.delta.content]
        assert ("".join(pieces), chunks[-1].finish_reason) == (whole.message.content, whole.finish_reason)
        counts.append(len(pieces))
    assert max(counts) > 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_at_its_cap_says_so(random, streamed):
    response = respond(random, streamed, input="Hi", max_output_tokens=20)
    assert (response.incomplete_details.reason, response.usage.output_tokens) == ("max_output_tokens", 20)


def test_sampling_settings_and_stop_sequences_are_honoured(random):
    def text(**keys):
        return chat(random, False, messages=ASKED, max_tokens=30, **keys).choices[0].message.content

    assert text() == text(temperature=0) == text(temperature=1, top_p=1e-6) != text(temperature=1, seed=1)
    stop = re.findall(r"[a-z]{2}", text())[1]
    assert text(stop=stop) == text().partition(stop)[0].strip()


@pytest.mark.parametrize("model", ["random", "taught"])
def test_even_an_unwilling_model_keeps_to_tool_choice_and_a_schema(request, model):
    client, tools = request.getfixturevalue(model), [tiny.CALCULATOR, PICK]
    for seed in range(3):
        keys = {"messages": ASKED, "temperature": 0.8, "seed": seed}
        named = chat(client, seed == 1, tools=tools, tool_choice=PICK, **keys).choices[0].message
        assert [(c.function.name, [*json.loads(c.function.arguments)]) for c in named.tool_calls] == [
            ("pick", ["size"])
        ]
        required = chat(client, False, tools=[PICK], tool_choice="required", **keys).choices[0].message
        assert {json.loads(call.function.arguments)["size"] for call in required.tool_calls} <= {"s", "m"}
        assert (
            not chat(client, False, tools=tools, tool_choice="none", max_tokens=40, **keys)
            .choices[0]
            .message.tool_calls
        )
        parsed = client.chat.completions.parse(model="gpt", response_format=Verdict, **keys).choices[0].message.parsed
        assert isinstance(parsed, Verdict)
    assert isinstance(client.responses.parse(model="gpt", input="Hi", text_format=Verdict).output_parsed, Verdict)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        *(("chat/completions", {key: value}, 400, key) for key, value in [
            ("n", 2), ("top_logprobs", 2), ("frequency_penalty", 1), ("made_up", 1), ("temperature", "hot"),
            ("max_tokens", 0), ("tool_choice", "required"), ("tool_choice", PICK), ("tools", [{"type": "web_search"}]),
            ("messages", []), ("messages", IMAGE), ("messages", [{"role": "tool", "content": "4"}]),
            ("messages", [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]),
            ("messages", [{"role": "user", "content": "long " * 3000}]),
            ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}),
        ]),
        ("chat/completions", {"user": "x" * 5_000_000}, 413, None),
        ("responses", {"background": True}, 400, "background"),
        ("responses", {"previous_response_id": "resp_0"}, 400, "previous_response_id"),
        ("responses", {"input": [{"type": "computer_call"}]}, 400, "input"),
        ("embeddings", {}, 404, None),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
@pytest.mark.parametrize("stream", [False, True])
def test_what_it_cant_honour_gets_openais_form_of_error(random, path, body, status, param, stream):
    base = {"input": "Hi"} if path == "responses" else {"messages": ASKED}
    with pytest.raises(openai.APIStatusError) as caught:
        random.post(path, cast_to=object, body={"model": "gpt", "stream": stream} | base | body)
    error = caught.value
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error")


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [{"role": "\\ud800"}]}'], ids=len)
def test_a_body_that_is_no_request_is_refused(random, body):
    response = httpx.post(f"{random.base_url}chat/completions", content=body)
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_requests_are_batched_and_a_dropped_stream_stops_its_work(plain_model, monkeypatch):
    sizes, compute = [], LocalEngine._compute
    monkeypatch.setattr(LocalEngine, "_compute", lambda self, found: (sizes.append(len(found)), compute(self, found)))
    with serve_model(plain_model, overrides=["model.dtype=float32"]) as url, ThreadPoolExecutor(8) as threads:

        def text(n, cap=40):
            asked = [{"role": "user", "content": f"Hi {n}"}]
            return chat(client_of(url), False, messages=asked, max_tokens=cap).choices[0].message.content

        assert list(threads.map(text, range(8))) == list(map(text, range(8))) and max(sizes) > 1
        client_of(url).chat.completions.create(model="gpt", messages=ASKED, max_tokens=1900, stream=True).close()
        text(0, 300)
        assert sizes[-1] == 1


def test_the_prompt_stays_cached_while_others_fill_the_cache(random, monkeypatch):
    monkeypatch.setattr("toolrl.engines.local.kv_cache._KEPT_SLOTS", 0)

    def cached(n):
        messages = [{"role": "system", "content": "Rules. " * 100}, {"role": "user", "content": f"{n} " * 150}]
        return chat(random, False, messages=messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert min(list(map(cached, range(40)))[1:]) > 300


def test_a_model_with_no_recipe_is_served_with_the_prompt_that_it_was_saved_with(tmp_path):
    trained = ChatFormat(tiny.tokenizer(), tool_prompt="names")
    with serve_model(tiny.save(tmp_path, tiny.model(), trained.tokenizer)) as url:
        usage = chat(client_of(url), False, messages=ASKED, tools=[tiny.CALCULATOR], max_tokens=1).usage
    assert usage.prompt_tokens == len(trained.encode(trained.render(ASKED, [tiny.CALCULATOR])))


def test_it_binds_beyond_loopback_only_with_a_key_and_answers_only_to_its_own_name(plain_model, random):
    with pytest.raises(toolrl.InputError, match="--api-key-env"), serve_model(plain_model, "0.0.0.0"):
        pass
    assert httpx.get(f"{random.base_url}models", headers={"host": "evil.example"}).status_code == 400


def test_the_command_serves_with_a_key_and_ends_on_a_signal(plain_model, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    command = [sys.executable, "-m", "toolrl", "serve", "--model", plain_model, "--port", "0", "--api-key-env", "KEY"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            named = dict(re.findall(r"(OPENAI_\w+)=(\S+)", next(line for line in server.stderr if "URL=" in line)))
            url = named["OPENAI_BASE_URL"]
            assert named["OPENAI_API_BASE"] == url  # LlamaIndex reads only this one, and would else go to OpenAI
            assert len(client_of(url, "secret").models.list().data) == 1
            with pytest.raises(openai.AuthenticationError):
                chat(client_of(url, "guess"), False, messages=ASKED)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0


def post(client, route="chat/completions", headers=None, **body):
    return httpx.post(f"{client.base_url}{route}", content=json.dumps(body), headers=headers, timeout=60)


def test_without_a_key_no_web_page_and_no_other_host_is_answered(random):
    for headers, status in ({"Origin": "https://a.example"}, 403), ({"Host": "host.docker.internal"}, 400):
        reply = post(random, headers=headers | {"Content-Type": "text/plain"}, messages=ASKED)
        assert reply.status_code == status and "--api-key-env" in reply.json()["error"]["message"]
    assert post(random, headers={"Origin": "http://localhost:3000"}, messages=ASKED, max_tokens=1).status_code == 200


def test_a_chain_of_definitions_and_a_huge_prompt_are_refused_before_any_work(random, monkeypatch):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1000)} | {"d1000": {}}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain}
    form = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    assert "levels deep" in post(random, messages=ASKED, response_format=form).json()["error"]["message"]
    tool = {"type": "function", "function": {"name": "deep", "parameters": schema}}
    assert post(random, messages=ASKED, tools=[tool], tool_choice="required", max_tokens=9).status_code in (200, 400)
    monkeypatch.setattr(ChatFormat, "encode", None)
    reply = post(random, messages=[{"role": "user", "content": "word " * 780_000}])
    assert reply.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "terms",
    [
        {"tools": [{"type": "function", "function": PICK["function"] | {"name": "calculator", "strict": True}}]},
        {
            "tools": [tiny.CALCULATOR, PICK],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [PICK]}},
        },
    ],
)
def test_a_strict_tool_and_allowed_tools_hold_a_model_that_would_call_otherwise(taught, terms, monkeypatch):
    habit = ChatFormat.render
    monkeypatch.setattr(ChatFormat, "render", lambda self, said, tools, **o: habit(self, said, [tiny.CALCULATOR], **o))
    reply = chat(taught, False, messages=ASKED, parallel_tool_calls=False, max_tokens=150, **terms)
    (made,) = reply.choices[0].message.tool_calls
    assert json.loads(made.function.arguments)["size"] in ("s", "m")


def test_a_set_in_a_schema_that_is_not_strict_and_truncation_are_taken(random):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}
    for strict, status in (False, 200), (True, 400):
        form = {"type": "json_schema", "json_schema": {"name": "set", "schema": schema, "strict": strict}}
        assert post(random, messages=ASKED, response_format=form).status_code == status
    long = [{"role": role, "content": "word " * 400} for _ in range(40) for role in ("user", "assistant")] + ASKED
    for truncation, status in ("disabled", 400), ("auto", 200):
        reply = post(random, "responses", input=long, truncation=truncation, max_tool_calls=2, max_output_tokens=1)
        assert reply.status_code == status


def test_a_request_in_flight_at_the_end_gets_an_error_that_it_can_read(plain_model, monkeypatch):
    begun = threading.Event()

    async def never(self, request):
        begun.set()
        await asyncio.sleep(60)

    monkeypatch.setattr(LocalEngine, "generate", never)
    with ThreadPoolExecutor() as pool:
        with serve_model(plain_model, overrides=["model.dtype=float32"]) as url:
            reply = pool.submit(post, client_of(url), messages=ASKED)
            assert begun.wait(30)
        assert (reply.result().status_code, reply.result().json()["error"]["code"]) == (503, "server_shutdown")


@pytest.mark.parametrize("streamed", [False, True])
def test_log_probabilities_are_the_models_own_at_any_temperature(random, plain_model, streamed):
    keys = {"messages": ASKED, "max_tokens": 12, "temperature": 1.5, "seed": 3}
    if streamed:
        chunks = random.chat.completions.create(model="m", logprobs=True, top_logprobs=3, stream=True, **keys)
        (found,) = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    else:
        found = chat(random, False, logprobs=True, top_logprobs=3, **keys).choices[0].logprobs
    spelled = b"".join(bytes(each.bytes) for each in found.content).decode(errors="replace")
    assert spelled.strip() == chat(random, False, **keys).choices[0].message.content
    template = ChatFormat(AutoTokenizer.from_pretrained(plain_model))
    prompt = torch.tensor([template.encode(template.render(ASKED, []))])
    plain = AutoModelForCausalLM.from_pretrained(plain_model)(prompt).logits[0, -1].log_softmax(-1).detach()
    first = found.content[0]
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(plain.topk(3).values.tolist(), abs=1e-4)
    assert float((plain - first.logprob).abs().min()) < 1e-4


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_gives_log_probabilities_if_they_are_included(random, streamed):
    keys = {"input": "Hi", "max_output_tokens": 5, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = list(random.responses.create(model="m", stream=True, **keys))[-1].response if streamed else None
    response = response or random.responses.create(model="m", **keys)
    assert [len(each.top_logprobs) for each in response.output[0].content[0].logprobs] == [2] * 5
