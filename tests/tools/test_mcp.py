import contextlib
import sys
from pathlib import Path

import pytest

import toolrl
from tests.support.recipes import call
from tests.support.servers import free_port, listening, running_children, web_server
from toolrl.envs.environment import open_environments
from toolrl.episode import ToolCall
from toolrl.errors import InputError

SERVER = str(Path(__file__).parents[1] / "support/mcp_server.py")
STDIO = {"type": "mcp", "command": ["python", SERVER], "mode": "live", "modes": {"wipe": "record"}}
ADD = call("add", a=3, b=4)


def over_http(port):
    return {"type": "mcp", "url": f"http://127.0.0.1:{port}/mcp", "mode": "live", "modes": {"wipe": "record"}}


@pytest.fixture(params=["stdio", "http"])
def server(request):
    port = free_port()
    with listening([sys.executable, SERVER, port], port) if request.param == "http" else contextlib.nullcontext():
        yield STDIO if request.param == "stdio" else over_http(port)


def test_tools_from_every_page_are_called_and_errors_are_read(project, server):
    calls = project.calls(server, ADD, call("fail"), call("add", a="x", b=1), call("wipe"), call("key"))
    assert [each.result for each in calls] == ["7", None, None, "Done.", "the key is None"]
    assert "fail" in calls[1].error and "not of type 'integer'" in calls[2].error


def test_only_allowed_tools_exist(project):
    allowed = {"type": "mcp", "command": STDIO["command"], "allow": ["add", "fail"], "mode": "live"}
    assert "there is no tool `die`" in project.calls(allowed, call("die"))[0].error
    with pytest.raises(InputError, match="Did you mean `add`"):
        project.calls(allowed | {"allow": ["ad"]}, "7")


def test_a_destructive_tool_needs_a_mode_and_the_dry_run_lists_what_is_live(project):
    with pytest.raises(InputError, match="wipe: record"):
        project.calls(STDIO | {"mode": None, "modes": {}, "side_effects": False}, "7")
    report = toolrl.dry_run(project.recipe(env={"tools": [STDIO]}))
    assert next(each.message for each in report.findings if each.code == "live_tools").endswith(
        "add, fail, die, for_inference, key."
    )


def test_a_stdio_server_that_dies_or_freezes_is_started_again(project, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter2")
    tool = STDIO | {"timeout": 2, "env": {"KEY": "${MY_KEY}"}}
    calls = project.calls(tool, call("die"), ADD, call("for_inference"), call("key"))
    assert [each.result or each.error for each in calls] == [
        "the server went away",
        "7",
        "timed out after 2 s",
        "the key is ${MY_KEY}",
    ]
    assert running_children() == []


def test_an_http_server_that_restarts_is_found_again(project):
    port = free_port()

    def add(env):
        made = ToolCall("add", {"a": 1, "b": 2})
        env.event_loop.wait_for(env.executors["add"].execute(made, env.tasks[0]))
        return made.result

    recipe = toolrl.load_recipe(project.recipe(env={"tools": [over_http(port)]}))
    with listening([sys.executable, SERVER, port], port) as first, open_environments(recipe.environments) as (env,):
        assert add(env) == "3"
        first.kill()
        first.wait()
        assert add(env) is None
        with listening([sys.executable, SERVER, port], port):
            assert add(env) == "3"


@pytest.mark.parametrize(
    ("command", "cause"),
    [("python -c 'import missing_thing'", "missing_thing"), ("no-such-program", "no-such-program")],
)
def test_a_server_that_does_not_start_is_explained(project, command, cause):
    with pytest.raises(InputError, match=f"(?s)can't be used.*{cause}"):
        project.calls({"type": "mcp", "command": command}, "7")


def legacy_server(fault):
    """One of the kind that has sessions. `fault` may answer a call in its place, given the call's number."""
    calls, sessions = [], []

    def answer(request, number):
        message = request.body if request.method == "POST" else {}
        method, headers = message.get("method"), {"Content-Type": "application/json"}
        if method == "initialize":
            sessions.append(number)
            headers["Mcp-Session-Id"] = str(number)
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "old", "version": "1"},
            }
        elif method == "tools/list":
            schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"^\p{L}+$"}}}
            result = {"tools": [{"name": "look", "inputSchema": schema, "annotations": {"readOnlyHint": True}}]}
        elif method == "tools/call":
            calls.append(message)
            if failed := fault(len(calls)):
                return failed
            result = {"content": [{"type": "text", "text": "1 found, for Åse"}], "structuredContent": {"room": 1}}
        else:
            return (202 if message and "id" not in message else 405), {}, ""
        return 200, headers, {"jsonrpc": "2.0", "id": message["id"], "result": result}

    return web_server(answer), calls, sessions


@pytest.mark.parametrize(("status", "sessions_opened"), [(400, 2), (429, 1), (502, 1), (503, 1)])
def test_a_lost_session_and_a_busy_server_are_tried_again(project, status, sessions_opened):
    server, calls, sessions = legacy_server(lambda number: number == 1 and (status, {}, "no"))
    with server as (url, _):
        (made,) = project.calls({"type": "mcp", "url": url}, call("look", name="Åse"))
    assert made.result == '1 found, for Åse\n{"room": 1}' and (len(calls), len(sessions)) == (2, sessions_opened)


def test_a_server_that_stays_busy_is_the_worlds_fault(project):
    with legacy_server(lambda number: (503, {}, ""))[0] as (url, _):
        (episode,) = project.play([call("look"), "7"], env={"tools": [{"type": "mcp", "url": url}]})
    assert "HTTP 503" in episode.unscored
