import itertools
import time

import pytest

from tests.support.recipes import call
from tests.support.servers import web_server
from toolrl.errors import InputError


def api(url, **settings):
    return {"type": "http", "name": "api", "url": url, "mode": "live", **settings}


def test_arguments_are_encoded_into_the_path_the_query_and_the_body(project):
    arguments = {
        "id": "string",
        "tag": {"type": "array", "place": "query"},
        "note": {"type": "string", "required": False},
    }
    with web_server(lambda request, n: {"data": {"name": "Tromsø"}}) as (url, seen):
        tool = api(
            f"{url}/orders/{{id}}",
            method="POST",
            arguments=arguments,
            query={"v": "2"},
            body={"by": "me"},
            select="data",
        )
        (made,) = project.calls(tool, call("api", id="a/../b?c#d@e", tag=["x&y=1", True], note="${HOME}"))
    assert seen[0].path == "/orders/a%2F..%2Fb%3Fc%23d%40e?v=2&tag=x%26y%3D1&tag=true"
    assert (seen[0].body, made.result) == ({"by": "me", "note": "${HOME}"}, '{"name": "Tromsø"}')


def test_the_model_cannot_leave_the_host(project):
    with web_server(lambda request, n: "stolen") as (other, reached):
        replies = {
            "/away": (302, {"Location": other}, ""),
            "/near": (302, {"Location": "/here"}, ""),
            "/loop": (302, {"Location": "/loop"}, ""),
        }
        with web_server(lambda request, n: replies.get(request.path, "home")) as (url, _):
            tool = api(f"{url}/{{path}}", arguments={"path": "string"})
            paths = ("away", "near", "loop", "..", other, other.replace("http://", "@"))
            calls = project.calls(tool, *(call("api", path=path) for path in paths))
    assert [each.result for each in calls] == [None, "home", None, None, "home", "home"]
    assert "another host" in calls[0].error and reached == []


@pytest.mark.parametrize(
    "url", ["http://{host}/a", "http://127.0.0.1{host}", "http://127.0.0.1:{host}/", "${BASE}{host}", "{host}"]
)
def test_an_argument_in_the_host_is_refused(project, url):
    with pytest.raises(InputError, match="can't be part of the host"):
        project.calls(api(url, arguments={"host": "string"}), "7")


def test_retries_honour_retry_after(project):
    replies = [(429, {"Retry-After": "1"}, ""), (503, {}, ""), "ok"]
    with web_server(lambda request, n: replies[n]) as (url, seen):
        assert project.calls(api(url), call("api"))[0].result == "ok"
    assert seen[1].at - seen[0].at >= 1


@pytest.mark.parametrize("method", ["POST", "DELETE"])
@pytest.mark.parametrize("reply", [(503, {"Retry-After": "0"}, "busy"), (307, {"Location": "/again"}, "")])
def test_an_unsafe_request_is_never_repeated(project, method, reply):
    with web_server(lambda request, n: reply) as (url, seen):
        assert project.calls(api(url, method=method), call("api"))[0].error.startswith(f"HTTP {reply[0]}")
    assert len(seen) == 1


def test_the_rate_limit_is_shared_and_waiting_for_it_is_no_time_out(project):
    with web_server(lambda request, n: (200, {"Set-Cookie": "a=b"}, "ok")) as (url, seen):
        episodes = project.play(*[[call("api"), "7"]] * 8, env={"tools": [api(url, rate_limit=5, timeout=1)]})
    assert all(episode.tool_calls[0].result == "ok" for episode in episodes)
    assert sum(later.at - earlier.at for earlier, later in itertools.pairwise(seen)) > 1.2
    assert not any("Cookie" in request.headers for request in seen)


def test_a_slow_server_times_out(project):
    with web_server(lambda request, n: time.sleep(2) or "late") as (url, _):
        assert project.calls(api(url, timeout=0.2), call("api"))[0].error == "timed out after 0.2 s"


def test_secrets_reach_the_server_and_nothing_else(sums, monkeypatch):
    with web_server(lambda request, n: (400, {}, f"{request.path} {request.headers['Authorization']}")) as (url, seen):
        tool = api(
            url, name="calculator", description="Evaluate an arithmetic expression.", arguments={"expression": "string"}
        )
        env = {"tools": [tool | {"headers": {"Authorization": "Bearer ${API_KEY}"}, "query": {"key": "${API_KEY}"}}]}
        with pytest.raises(InputError, match="export API_KEY"):
            sums.train(env=env)
        monkeypatch.setenv("API_KEY", "hunter2/+ x")
        run = sums.train(env=env).run
    assert seen[0].headers["Authorization"] == "Bearer hunter2/+ x"
    assert "Bearer ${API_KEY}" in (run / "episodes/step-1.jsonl").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
