"""Outside services, and users' functions, as they really behave."""

import json

import pytest

import toolrl
from tests.support import tiny
from tests.support.recipes import call
from tests.support.servers import completion, web_server
from tests.tools.test_mcp import STDIO
from toolrl.chat.format import ChatFormat
from toolrl.episode import ToolCall
from toolrl.recipe.starter import Ingredients, from_ingredients
from toolrl.runtime.secrets import Secrets
from toolrl.tools.mcp import result_text


@pytest.mark.parametrize("echo", [r"sk-a\/b+é", r"sk-a\\/b\u002b\u00E9", "sk-a%2fb%2B%C3%A9", "sk-a&#x2F;b&#43;é"])
def test_a_secret_is_struck_out_however_it_is_escaped(monkeypatch, echo):
    monkeypatch.setenv("ODD_KEY", "sk-a/b+é")
    Secrets().fill("${ODD_KEY}")
    assert Secrets().hide(f'{{"key": "{echo}"}} sk-a') == '{"key": "${ODD_KEY}"} sk-a'


def test_an_mcp_tool_that_is_not_declared_harmless_is_named_and_init_gives_it_a_mode(project):
    server = STDIO | {"mode": None, "modes": {"wipe": "record", "key": "live"}}
    with pytest.raises(toolrl.InputError, match=r"modes: \{fail: record, die: record, for_inference: record\}"):
        toolrl.dry_run(project.recipe(env={"tools": [server]}))
    wanted = Ingredients(project.folder / "tasks.jsonl", None, None, [], [" ".join(STDIO["command"])], None)
    assert "modes: {add: live, fail: record, die: record," in from_ingredients(wanted, project.folder)


def test_an_mcp_result_keeps_its_links_and_its_data():
    link = {"type": "resource_link", "uri": "file:///a.txt", "name": "a"}
    assert result_text([link]) == "[resource_link a file:///a.txt]"
    assert result_text([{"type": "text", "text": "Found 17."}], {"ids": [7]}) == 'Found 17.\n{"ids": [7]}'
    assert result_text([{"type": "text", "text": "7"}], {"result": 7}) == "7"


def reasoning_model(text):
    """It refuses a temperature, and thinks for 2,000 tokens."""

    def answer(request, number):
        if "temperature" in request.body:
            return 400, {}, "Unsupported value: 'temperature' does not support 0 with this model."
        if request.body["max_tokens"] < 2000 or text is None:
            return {"choices": [{"message": {"role": "assistant", "content": None}, "finish_reason": "length"}]}
        return completion(text)

    return web_server(answer)


def test_a_judge_and_a_user_that_reason_work_or_say_why_not(project):
    with reasoning_model('{"score": 10}') as (url, _):
        judge = {"type": "judge", "url": url, "model": "m", "rubric": "Be right."}
        assert project.play(["7"], env={"rewards": {"outcome": [judge]}})[0].rewards == {"judge": 1}
    with reasoning_model("<think>Hm.</think>Sure?") as (url, _):
        (episode,) = project.play(["6", "7"], env={"user": {"url": url, "model": "m", "max_messages": 1}})
        assert episode.turns[0].observations[0]["content"] == "Sure?" and episode.correct
    for text, cause in ((None, "tokens reasoning"), ("", "it is empty")):
        with reasoning_model(text) as (url, _):
            assert cause in project.play(["7"], env={"user": {"url": url, "model": "m"}})[0].unscored


def test_a_529_is_tried_again_and_a_long_retry_after_is_honoured(project):
    with web_server(lambda _, n: [(529, {}, ""), (429, {"Retry-After": 1}, ""), "fine"][n]) as (url, seen):
        tool = {"type": "http", "name": "get", "description": "Get.", "url": url, "timeout": 0.5}
        assert project.calls(tool, call("get"))[0].result == "fine" and seen[2].at - seen[1].at >= 1


def test_a_dotted_name_is_mapped_for_an_openai_server(project):
    schema = {"name": "math.add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
    rows = [{"prompt": f"Q{n}", "tools": [schema], "calls": [{"name": "math.add", "arguments": {}}]} for n in range(9)]
    recipe = project.recipe(env={"tools": [], "tasks": project.tasks(rows) | {"tools": "tools", "calls": "calls"}})

    def answer(request, number):
        name = request.body["tools"][0]["function"]["name"] if request.body else None
        return (
            {"data": [{"id": "m"}]}
            if not name
            else (400, {}, "bad name")
            if "." in name
            else completion(None, (name, "{}"))
        )

    with web_server(answer) as (url, _):
        assert toolrl.evaluate(url, recipe).metrics["accuracy"].mean == 1


def test_lfm2s_calls_are_read_as_python():
    chat = ChatFormat(tiny.tokenizer(tiny.bundled_template("lfm2_2_5")))
    text = r"""<|tool_call_start|>[a.b(s='c = \'P\'', on=True, from=[1, {"k": null}]), ping()]<|tool_call_end|>"""
    expected = [ToolCall("a.b", {"s": "c = 'P'", "on": True, "from": [1, {"k": None}]}), ToolCall("ping", {})]
    assert chat.syntax.parse(text, []).calls == expected
    assert chat.syntax.parse("<|tool_call_start|>[f(x=open('a'))]<|tool_call_end|>", []).malformed


def test_granites_arguments_may_be_a_string():
    chat = ChatFormat(tiny.downloaded_tokenizer("ibm-granite/granite-4.0-350m"))
    text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': json.dumps({'x': 1})})}\n</tool_call>"
    assert chat.syntax.parse(text, []).calls == [ToolCall("f", {"x": 1})]
    assert ChatFormat(tiny.tokenizer()).syntax.parse(text, []).malformed


SIGNATURES = '''
from pydantic import Field

def forecast(town: str, /, unit: str = Field("celsius", description="The scale."), days: int = Field(ge=1)) -> str:
    """Forecast."""
    return f"{town} {unit} {days}"

def total(*amounts: int) -> int:
    """Add."""
    return sum(amounts)

def anything(**fields):
    """Do."""
'''


def test_fields_and_variadic_parameters(project):
    project.write("tools.py", SIGNATURES)
    tried = [call("forecast", town="Elm", days=2), call("forecast", town="Elm", days=0), call("forecast", town="Elm")]
    good, too_few, missing = project.calls("tools.py:forecast", *tried)
    assert good.result == "Elm celsius 2" and "minimum" in too_few.error and "required" in missing.error
    assert project.calls("tools.py:total", call("total", amounts=[3, 4]))[0].result == "7"
    with pytest.raises(toolrl.InputError, match=r"takes only `\*\*fields`"):
        project.calls("tools.py:anything", "7")
