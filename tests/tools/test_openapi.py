"""OpenAPI files as tools, against a server on loopback."""

import base64
import json
import random
from pathlib import Path

import jsonschema
import pytest

import toolrl
from tests.support.recipes import call, public_data
from tests.support.servers import web_server
from toolrl.envs.environment import open_environments
from toolrl.synthesis.values import Values

TEXT, TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
NODE = {"$ref": "#/components/schemas/Node"}
NODE_SCHEMA = {
    "type": "object",
    "required": ["id", "serial"],
    "properties": {
        "id": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
        "serial": {"type": "string", "readOnly": True},
        "note": {"type": "string", "nullable": True},
        "children": {"type": "array", "items": NODE},
    },
}


def parameter(name, place, schema=TEXT, **others):
    return {"name": name, "in": place, "schema": schema, **others}


def body(schema, kind="application/json"):
    return {"requestBody": {"required": True, "content": {kind: {"schema": schema}}}}


PATHS = {
    "/nodes/{id}": {
        "parameters": [{"$ref": "parts.yaml#/id"}],
        "put": {"operationId": "put node", "tags": ["write"], **body({"allOf": [NODE]})},
        "get": {
            "tags": ["read"],
            "parameters": [
                parameter("id", "query"),
                parameter("joined", "query", TEXTS, explode=False),
                parameter("each[]", "query", TEXTS),
                parameter("piped", "query", TEXTS, style="pipeDelimited", explode=False),
                parameter("filter", "query", {"type": "object"}, style="deepObject"),
                parameter("deep", "query", {"type": "boolean"}),
                parameter("X-Team", "header"),
                parameter("theme", "cookie"),
            ],
        },
    },
    "/tags": {"post": {"operationId": "setTags", "tags": ["write"], **body(TEXTS)}},
    "/login": {
        "post": {
            "operationId": "login",
            "security": [],
            **body({"properties": {"user": TEXT, "more": {"type": "object"}}}, "application/x-www-form-urlencoded"),
        }
    },
    "/files": {"post": {"operationId": "upload", **body(TEXT, "multipart/form-data")}},
    "/far": {"get": {"operationId": "far", "parameters": [{"$ref": "../outside.yaml#/id"}]}},
    "/sloppy": {"get": {"operationId": "sloppy", "parameters": [parameter("x", "query", {"type": "int"})]}},
    "/odd": {"get": {"operationId": "odd", "parameters": [{"name": "x"}]}},
}
SCHEMES = {
    "key": {"type": "apiKey", "in": "query", "name": "key"},
    "token": {"type": "http", "scheme": "bearer"},
    "login": {"type": "http", "scheme": "basic"},
}


@pytest.fixture
def api(project):
    (project.folder / "api").mkdir()
    for name in ("api/parts.yaml", "outside.yaml"):
        project.write(name, "id: {name: id, in: path, required: true, schema: {type: string}}")
    with web_server(lambda request, _: {"auth": request.headers.get("Authorization")}) as (url, seen):
        whole = {"openapi": "3.0.3", "servers": [{"url": url + "/{base}", "variables": {"base": {"default": "v1"}}}]}
        whole |= {"paths": PATHS, "components": {"schemas": {"Node": NODE_SCHEMA}, "securitySchemes": SCHEMES}}
        project.write("api/api.json", json.dumps(whole | {"security": [{name: []} for name in SCHEMES]}))
        yield {"type": "openapi", "path": "api/api.json"}, seen


def test_each_value_reaches_its_own_place(project, api):
    tool, seen = api
    read = {"id": "a/b ?", "query_id": "q&r", "joined": ["x", "y,z"], "each[]": ["1", "2"], "piped": ["p", "q"]}
    read |= {"filter": {"size": 3}, "deep": True, "X-Team": "blue", "theme": "a; b=c"}
    tree = {"body_id": 7, "note": None, "children": [{"id": 8, "children": [{"id": 9}]}]}
    texts = call("get_nodes_id", **read), call("put_node", id="n1", **tree), call("setTags", body=["a"])
    assert not any(
        each.error
        for each in project.calls(tool | {"mode": "live"}, *texts, call("login", user="ø &", more={"order": 42}))
    )
    query = "id=q%26r&joined=x,y%2Cz&each%5B%5D=1&each%5B%5D=2&piped=p%7Cq&filter%5Bsize%5D=3&deep=true"
    assert [(each.method, each.path, each.body) for each in seen] == [
        ("GET", f"/v1/nodes/a%2Fb%20%3F?{query}", b""),
        ("PUT", "/v1/nodes/n1", {"id": 7, "note": None, "children": tree["children"]}),
        ("POST", "/v1/tags", ["a"]),
        ("POST", "/v1/login", b"user=%C3%B8%20%26&more%5Border%5D=42"),
    ]
    assert (seen[0].headers["X-Team"], seen[0].headers["Cookie"]) == ("blue", "theme=a%3B%20b%3Dc")


def test_a_write_is_recorded_and_a_bad_value_is_sent_nowhere(project, api):
    tool, seen = api
    bad = [call("put_node", id="n", body_id=1, children=[{"id": 0}]), call("get_nodes_id", id="..")]
    bad.append(call("get_nodes_id", **{"id": "n", "X-Team": "a\r\nHost: b"}))
    recorded, *refused = project.calls(tool, call("setTags", body=["a"]), *bad)
    assert recorded.result == "Done." and all(each.error for each in refused) and not seen


@pytest.mark.parametrize(
    ("scheme", "path", "header"),
    [
        ("key", "/v1/nodes/n?key=ann%3Asecret", None),
        ("token", "/v1/nodes/n", "Bearer ann:secret"),
        ("login", "/v1/nodes/n", "Basic " + base64.b64encode(b"ann:secret").decode()),
    ],
)
def test_a_credential_goes_where_its_scheme_says_and_the_model_never_reads_it(
    project, api, monkeypatch, scheme, path, header
):
    tool, seen = api
    monkeypatch.setenv("SECRET", "ann:secret")
    tool |= {"auth": {scheme: "${SECRET}"}, "modes": {"login": "live"}}
    read, _ = project.calls(tool, call("get_nodes_id", id="n"), call("login", user="a"))
    assert [(each.path, each.headers.get("Authorization")) for each in seen] == [(path, header), ("/v1/login", None)]
    assert not header or header.split()[1] not in read.result


def test_operations_are_chosen_and_each_that_is_left_out_says_why(project, api):
    def dry_run(**keys):
        return toolrl.dry_run(project.recipe(env={"tools": [api[0] | keys]}, train={"audit": False}))

    found = dry_run()
    assert found.envs[0].tools == {"get_nodes_id": "live", **dict.fromkeys(("put_node", "setTags", "login"), "record")}
    reasons = [each.message for each in found.findings if each.code == "tool_left_out"]
    assert all(
        why in reason for why, reason in zip(("multipart", "outside.yaml", "`type`", "malformed"), reasons, strict=True)
    )
    assert [*dry_run(tags=["read"], operations=["put node"]).envs[0].tools] == ["get_nodes_id", "put_node"]
    for keys, problem in (({"operations": ["upload"]}, "multipart"), ({"tags": ["raed"]}, "Did you mean `read`")):
        with pytest.raises(toolrl.InputError, match=problem):
            dry_run(**keys)


@pytest.mark.parametrize(("name", "tools", "left_out"), [("petstore-expanded.yaml", 4, 0), ("qdrant.json", 67, 2)])
def test_files_that_others_wrote_load_and_their_drawn_calls_can_be_sent(project, name, tools, left_out):
    with web_server(lambda *_: {}) as (url, seen):
        tool = {"type": "openapi", "path": public_data(f"openapi/{name}"), "url": url, "mode": "live"}
        with open_environments(toolrl.load_recipe(project.recipe(env={"tools": [tool]})).environments) as (env,):
            assert (len(env.executors), len(env.resources.notes)) == (tools, left_out)
            values = Values({}, {})
            for executor in env.executors.values():
                jsonschema.Draft202012Validator.check_schema(executor.tool.parameters | {"$defs": {}})
                for seed in range(4):
                    arguments = values.arguments(executor.tool, random.Random(seed))
                    values.ideas |= {place: ["word"] for place in values.lacking}
                made = toolrl.ToolCall(executor.tool.name, arguments)
                env.event_loop.wait_for(executor.execute(made, toolrl.Task(0, [])))
                assert made.succeeded, made
    assert len(seen) == tools and not any("{" in each.path for each in seen)


def test_swagger_2_is_refused_with_a_remedy(project):
    path = Path(public_data("openapi/petstore-swagger-2.yaml"))
    ended = project.run("init", "--openapi", path)
    assert ended.returncode == 2 and "swagger2openapi" in ended.stderr and not (project.folder / "config.yaml").exists()
