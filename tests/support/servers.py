"""Real servers on loopback."""

import contextlib
import json
import secrets
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

_PORTS = range(10_000, 29_000)
_given = set()


def free_port():
    """Below the ports that the system hands out, or another socket could get it while a slow server starts."""
    while True:
        port = secrets.choice(_PORTS)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if port not in _given:
                _given.add(port)
                return port


@contextlib.contextmanager
def listening(command, port):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 300
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.05)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def running_children():
    """Those that the code under test started. multiprocessing's tracker belongs to the test process."""
    alive = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "resource_tracker" not in " ".join(child.cmdline())]


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: object
    at: float


@contextlib.contextmanager
def web_server(answer):
    """`answer` takes the request and its number, and gives a body, or a status, headers and a body."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            body = json.loads(body) if body and "json" in self.headers.get("content-type", "") else body
            seen.append(request := Seen(self.command, self.path, dict(self.headers), body, time.monotonic()))
            reply = answer(request, len(seen) - 1)
            status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(data)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_PUT = do_PATCH = do_POST = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def completion(content, *calls):
    """An OpenAI-shaped reply. A call is its name and its arguments as text."""
    made = [{"id": f"c{n}", "function": {"name": name, "arguments": text}} for n, (name, text) in enumerate(calls)]
    message = {"role": "assistant", "content": content, "tool_calls": made or None}
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"completion_tokens": 3}}
