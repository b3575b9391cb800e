"""The finer rules of the OpenAPI specification, and files of real size."""

import json

import pytest

from tests.support.recipes import call
from tests.support.servers import web_server
from toolrl.tools.executor import argument_problems
from toolrl.tools.openapi.document import read_description
from toolrl.tools.openapi.operations import read_operations
from toolrl.yaml_document import to_yaml

TEXT = {"type": "string"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def holding(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def posting(schema, kind="application/json", required=True, **more):
    return {
        "post": {
            "operationId": "send",
            "requestBody": {"required": required, "content": {kind: {"schema": schema}}},
            **more,
        }
    }


def operations(project, paths, schemas, name="api.json", write=json.dumps):
    path = project.write(name, write({"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}))
    return read_operations(read_description(str(path)), [])


SCHEMAS = {
    "Stored": holding(id={"type": "integer", "readOnly": True}, name=TEXT),
    "Needed": {"allOf": [{"required": ["id", "name"]}]},
    "Pet": holding("kind", kind=TEXT)
    | {"oneOf": [ref("Cat"), ref("Dog")]}
    | {"discriminator": {"propertyName": "kind", "mapping": {"dog": "#/components/schemas/Dog"}}},
    "Cat": {"allOf": [ref("Pet"), holding(lives={"type": "integer"})]},
    "Dog": {"allOf": [ref("Pet"), holding(bark=TEXT)]},
}


@pytest.mark.parametrize(
    ("operation", "valid", "invalid"),
    [
        (posting(holding("a", a={"nullable": True})), [{"a": 1}, {"a": None}], [{}]),
        (posting(holding(a={"type": "number", "multipleOf": 0.01})), [{"a": 19.99}], [{"a": 19.995}]),
        (posting(holding(a={"type": "string", "pattern": r"^\p{L}+$"})), [{"a": "Åse"}], [{"a": "A1"}]),
        (posting(holding(a={"allOf": [ref("Stored"), ref("Needed")]})), [{"a": {"name": "x"}}], [{"a": {}}]),
        (posting({"allOf": [ref("Stored"), holding("id", id=TEXT)]}), [{}], [{"id": "1"}]),
        (posting({"allOf": [holding(a={"minimum": 1}), holding(a={"minimum": 0})]}), [{"a": 1}], [{"a": 0}]),
        (
            posting(ref("Pet")),
            [{"body": {"kind": "dog", "bark": "yap"}}, {"body": {"kind": "Cat"}}],
            [{"body": {"kind": "Cat", "lives": "9"}}, {"body": {"kind": "fish"}}],
        ),
        (posting(ref("Cat")), [{"kind": "Cat", "lives": 9}], [{"lives": 9}]),
        (posting(holding("a", a=TEXT, b=TEXT), required=False), [{}, {"a": "x"}], [{"b": "x"}]),
    ],
)
def test_a_call_is_valid_as_the_specification_says(project, operation, valid, invalid):
    (read,) = operations(project, {"/": operation}, SCHEMAS)
    passes = [argument_problems(read.parameters, arguments) is None for arguments in (*valid, *invalid)]
    assert passes == [True] * len(valid) + [False] * len(invalid)


def test_a_request_is_sent_as_the_specification_says(project, monkeypatch):
    monkeypatch.setenv("SESSION", "a+b/c==")
    parameters = [{"name": "at", "in": "query", "allowReserved": True, "schema": TEXT}]
    operation = posting(holding(a=TEXT), "application/x-www-form-urlencoded; charset=utf-8", parameters=parameters)
    schemes = {"securitySchemes": {"key": {"type": "apiKey", "in": "cookie", "name": "sid"}}}
    described = {
        "openapi": "3.0.3",
        "servers": [{"url": "/api/v3"}],
        "paths": {"/go": operation},
        "components": schemes,
    }
    project.write("api.json", json.dumps(described))
    with web_server(lambda request, number: "ok") as (url, seen):
        tool = {"type": "openapi", "path": "api.json", "url": url, "mode": "live", "auth": {"key": "${SESSION}"}}
        project.calls(tool, call("send", at="a/b:c&d=e", a="x y"))
    (request,) = seen
    assert (request.path, request.body) == ("/api/v3/go?at=a/b:c%26d%3De", b"a=x%20y")
    assert request.headers["Cookie"] == "sid=a+b/c=="


def test_an_operation_over_600_linked_schemas_is_read(project):
    schemas = {f"S{n}": holding(next=ref(f"S{(n + 1) % 600}"), other=ref(f"S{n * 7 % 600}")) for n in range(600)}
    (read,) = operations(project, {"/": posting(ref("S0"))}, schemas)
    assert read.problem is None and len(read.parameters["$defs"]) == 600


@pytest.mark.slow
def test_a_yaml_file_of_3000_operations_is_read(project):
    fields = holding(**{f"field{n}": {"type": "string", "description": "A field.", "maxLength": 9} for n in range(20)})
    paths = json.loads(json.dumps({f"/p{n}": posting(fields, operationId=f"op{n}") for n in range(3000)}))
    assert [each.problem for each in operations(project, paths, {}, "api.yaml", to_yaml)] == [None] * 3000
