"""Agents on the standard library alone, which start in a moment."""

import textwrap

_CLIENT = """
import http.client, json, os, sys, time
from urllib.parse import urlsplit

SCHEMA = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS = [{"type": "function", "function": {
    "name": "calculator", "description": "Evaluate an arithmetic expression.", "parameters": SCHEMA}}]
URL, KEY = urlsplit(os.environ["OPENAI_BASE_URL"]), os.environ["OPENAI_API_KEY"]

def send(messages, headers={}, key=KEY, **others):
    connection = http.client.HTTPConnection(URL.netloc)
    body = json.dumps({"model": "gpt", "messages": messages, "tools": TOOLS} | others)
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {key}"} | headers)
    return connection

def ask(messages, **others):
    response = send(messages, **others).getresponse()
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    if not others.get("stream"):
        return json.load(response)["choices"][0]["message"]
    lines = [line[6:] for line in response.read().decode().splitlines() if line.startswith("data: {")]
    deltas = [json.loads(line)["choices"][0]["delta"] for line in lines]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    return {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas), "tool_calls": calls}

def user(text):
    return {"role": "user", "content": text}

def results(reply):
    def add(call):
        return str(sum(map(int, json.loads(call["function"]["arguments"])["expression"].split("+"))))
    return [{"role": "tool", "tool_call_id": c["id"], "content": add(c)} for c in reply.get("tool_calls") or ()]

def solve(prompt, rewrite=lambda messages: messages, **others):
    messages = [user(prompt)]
    while said := results(reply := ask(rewrite(messages), **others)):
        messages += [reply, *said]
    return reply["content"]
"""


def with_agent(project, source="run = solve", **settings):
    """Makes the project's agent `run`, written with the client above. Its `solve` is a plain loop that can add."""
    project.write("agent.py", _CLIENT + textwrap.dedent(source))
    kind = {} if "command" in settings else {"ref": "agent.py:run"}
    project.base["env"] = {key: value for key, value in project.base["env"].items() if key != "tools"}
    project.base["env"]["agent"] = kind | settings
    return project
