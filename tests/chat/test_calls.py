import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.recipes import call
from toolrl.chat.calls import JSON_IN_TAGS, LLAMA_JSON, XML_PARAMETERS
from toolrl.chat.templates import SAMPLE_TOOLS

# Model-labelled turns, with the calls that must be found in each.
CASES = [
    json.loads(line) for line in (Path(__file__).parent / "toolcalls.jsonl").read_text(encoding="utf-8").splitlines()
]
PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    '{"name": "a", "arguments": {}}',
    "<function=a>",
    "</function>",
]
PIECES += ["<parameter=b>", "</parameter>", "{", "}", '"', "\\", "\n", "[", "1e999", "\ud800", "<|python_tag|>"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(PIECES[:4]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    turn = JSON_IN_TAGS.parse(case["text"], [])
    assert [{"name": each.name, "arguments": each.arguments} for each in turn.calls] == case["calls"]
    assert turn.malformed == case["malformed"]


@given(VALUES)
def test_any_arguments_are_read_back(value):
    turn = JSON_IN_TAGS.parse(call("tool", value=value), [])
    assert (turn.calls[0].arguments, turn.malformed, turn.content) == ({"value": value}, False, "")


@pytest.mark.parametrize("syntax", [JSON_IN_TAGS, XML_PARAMETERS, LLAMA_JSON])
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_junk_never_raises_and_a_stray_tag_is_never_an_answer(syntax, text):
    turn = syntax.parse(text, SAMPLE_TOOLS)
    assert syntax is LLAMA_JSON or turn.malformed or "<tool_call>" not in turn.content.replace("<tool_<", "")


def test_xml_values_are_typed_by_the_schema():
    body = "<parameter=place>\n007\n</parameter>\n<parameter=days>\n3\n</parameter>"
    turn = XML_PARAMETERS.parse(f"<tool_call>\n<function=sample_tool>\n{body}\n</function>\n</tool_call>", SAMPLE_TOOLS)
    assert turn.calls[0].arguments == {"place": "007", "days": 3}


def test_a_stray_end_of_reasoning_hides_no_call():
    assert JSON_IN_TAGS.parse('<tool_call>{"name": "a", "argu</think>7', []).malformed


@pytest.mark.parametrize(("text", "malformed"), [('{"name": "Ada"}', False), ('{"name": "sample_tool"}', True)])
def test_llama_may_answer_in_json(text, malformed):
    assert LLAMA_JSON.parse(text, SAMPLE_TOOLS).malformed == malformed
