"""A run that has learned two of its three tools, and a large model on loopback that knows them all."""

import json
import random
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support import tiny
from tests.support.lamps import TOOLS, lamp_tasks
from tests.support.recipes import Project


@pytest.fixture(scope="session")
def lamps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lamps")
    project = Project(folder, tiny.save(folder / "base", tiny.model("llama", initializer_range=0.02), tiny.tokenizer()))
    rows = lamp_tasks(random.Random(0), 700, ("on", "off"))
    tasks = project.tasks([row | {"tools": TOOLS} for row in rows]) | {"tools": "tools", "calls": "calls"}
    project.base["env"] = {"tasks": tasks, "tool_prompt": "names"}
    project.base["generation"] = {"max_new_tokens": 64}
    project.base["eval"] = {"validation_tasks": 120, "tasks": 40}
    project.train(warm_start={"epochs": 2, "learning_rate": 5e-3, "batch_size": 4}, train={"steps": 0, "audit": False})
    return project


def _answer(path, body):
    """The answer, and the events of its stream."""
    call = {"name": "dim", "arguments": "{}"}
    if path.endswith("/responses"):
        item = {"type": "function_call", "id": "fc_big", "call_id": "big", **call}
        response = {
            "id": f"resp_big{time.monotonic_ns()}",
            "object": "response",
            "status": "completed",
            "output": [item],
        }
        if "previous_response_id" in body:
            raise LookupError("it was sent an id")
        begun = {"type": "response.created", "response": response | {"output": [], "status": "in_progress"}}
        return response, [begun, {"type": "response.completed", "response": response}]
    message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "big", "type": "function", "function": call}],
    }
    first = {"role": "assistant", "tool_calls": [{"index": 0, "id": "big", "function": call | {"arguments": "{"}}]}
    deltas = [first, {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, {}]
    events = [
        {"choices": [{"index": 0, "delta": each, "finish_reason": None if each else "tool_calls"}]} for each in deltas
    ]
    return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}, events


class _Large(BaseHTTPRequestHandler):
    """It misbehaves as the request's `user` says."""

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(sent)
        self.server.seen.append((self.path, dict(self.headers), sent))
        whole, events = _answer(self.path, body)
        fault = body.get("user")
        if fault == "hang":
            return time.sleep(3)
        if fault == "fail":
            whole = {"error": {"message": f"Bad key: {self.headers['authorization']}"}}
        is_stream = body.get("stream") and fault != "fail"
        data = "".join(f"data: {json.dumps(each)}\n\n" for each in events) if is_stream else json.dumps(whole)
        self.send_response(429 if fault == "fail" else 200)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write(data.encode()[: len(data) * 2 // 3 if fault == "drop" else None])

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture(scope="module")
def large():
    with _Server(("127.0.0.1", 0), _Large) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
