import json
import re

import pytest

from tests.support import tiny
from toolrl.chat.format import ChatFormat
from toolrl.chat.templates import SAMPLE_ANSWER, SAMPLE_CALL, SAMPLE_EXCHANGE, SAMPLE_QUESTION, SAMPLE_TOOLS
from toolrl.chat.transcript import Transcript
from toolrl.episode import Turn, call_id, tool_message
from toolrl.errors import InputError

# A bundled template, its call syntax, and the stop tokens of the models that use it.
FAMILIES = {
    "qwen2_5": ("JSON in tags", ["<|im_end|>"]),
    "qwen3": ("JSON in tags", ["<|im_end|>"]),
    "qwen3_5_think": ("XML parameters", ["<|im_end|>"]),
    "qwen3_5_nothink": ("XML parameters", ["<|im_end|>"]),
    "qwen3_coder": ("XML parameters", ["<|im_end|>"]),
    "nemotron_3_nano": ("XML parameters", ["<|im_end|>"]),
    "llama3_1": ("Llama 3 JSON", ["<|eot_id|>", "<|eom_id|>"]),
    "llama3_2": ("Llama 3 JSON", ["<|eot_id|>", "<|eom_id|>"]),
    "glm4moe": ("TRL's response template", ["<|user|>", "<|observation|>"]),
    "gptoss": ("TRL's response template", ["<|return|>", "<|call|>"]),
    "gemma4": ("TRL's response template", ["<turn|>", "<|tool_response>"]),
    "lfm2_2_5": ("Python calls", ["<|im_end|>"]),
}


def family(name, stops=("<|im_end|>",), **settings):
    template = tiny.bundled_template(name)
    special = sorted({*re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<\w+_of_turn>", template), *stops})
    tokenizer = tiny.tokenizer(template, special, eos=stops[0], bos_token="<s>")
    return ChatFormat(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)), **settings)


def result(text):
    return [{"role": "tool", "tool_call_id": call_id(0), "name": SAMPLE_CALL.name, "content": text}]


def written(chat, turn):
    return chat.write(turn.to_message(), SAMPLE_TOOLS)


def read(chat, text):
    return chat.read([*chat.encode(text), chat.end_of_turn], True, SAMPLE_TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_plays_an_exchange_in_its_own_format(name):
    syntax, stops = FAMILIES[name]
    chat = family(name, stops)
    assert chat.note == f"the model's own ({syntax})"
    text = written(chat, Turn("", calls=[SAMPLE_CALL]))
    turn = read(chat, text)
    assert (turn.calls, turn.malformed) == ([SAMPLE_CALL], False)
    answer = read(chat, written(chat, Turn("", content="It rains.")))
    assert (answer.content, answer.calls, answer.malformed) == ("It rains.", [], False)

    transcript = Transcript(chat, SAMPLE_QUESTION, SAMPLE_TOOLS, "keep")
    start = list(transcript.ids)
    turn.output_ids, turn.observations = chat.ids_of(turn, SAMPLE_TOOLS), result("Sunny")
    ends = [chat.decode([chat.stop_for(each)]) for each in (answer, turn)]
    assert ends == [stops[0], stops[-1] if "TRL" in syntax else stops[0]]
    transcript.add(turn)
    assert transcript.ids[: len(start) + len(turn.output_ids)] == start + turn.output_ids
    rendered = chat.render([*SAMPLE_QUESTION, turn.to_message(), *turn.observations], SAMPLE_TOOLS)
    assert chat.decode(transcript.ids).partition("Sample Town")[2] == rendered.partition("Sample Town")[2]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_broken_call_is_never_taken_for_an_answer(name):
    chat = family(name, FAMILIES[name][1])
    text = written(chat, Turn("", calls=[SAMPLE_CALL]))
    for end in range(text.index(SAMPLE_CALL.name) + len(SAMPLE_CALL.name), len(text.rstrip())):
        turn = read(chat, text[:end])
        assert turn.malformed or turn.calls == [SAMPLE_CALL], text[:end]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_is_told_once_of_a_broken_call(name):
    chat = family(name, FAMILIES[name][1])
    earlier = [*SAMPLE_EXCHANGE, SAMPLE_ANSWER, {"role": "user", "content": "Second question"}]
    transcript = Transcript(chat, earlier, SAMPLE_TOOLS)
    text = written(chat, Turn("", calls=[SAMPLE_CALL])).partition("Town")[0]
    turn = read(chat, text)
    assert turn.malformed
    turn.output_ids, turn.observations = [*chat.encode(text), chat.end_of_turn], [tool_message(0, "error", "Oh no")]
    transcript.add(turn)
    assert [chat.decode(transcript.ids).count(part) for part in ("Oh no", "Second question")] == [1, 1]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "lfm2_2_5"])
@pytest.mark.parametrize("content", ["", "One moment."])
def test_thinking_that_the_template_keeps_is_kept(name, content):
    chat = family(name, FAMILIES[name][1])
    turn = Turn("", content, "Ponder.", [SAMPLE_CALL], observations=result("Sunny"))
    turn.output_ids = chat.ids_of(turn, SAMPLE_TOOLS)
    transcript = Transcript(chat, SAMPLE_QUESTION, SAMPLE_TOOLS, "template")
    grown = transcript.ids + turn.output_ids
    transcript.add(turn)
    assert "Ponder." in chat.decode(turn.output_ids) and transcript.ids[: len(grown)] == grown


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: ChatFormat(tiny.downloaded_tokenizer(tiny.SMOL)), "drops tool schemas and calls"),
        (lambda: ChatFormat(tiny.downloaded_tokenizer("HuggingFaceTB/SmolLM3-3B")), "drops"),
        (lambda: family("gemma3", ["<end_of_turn>"]), "raises on tool messages"),
        (lambda: ChatFormat(tiny.tokenizer(None)), "no chat template"),
    ],
)
def test_a_template_that_cannot_carry_tools_gets_toolrls_format(make, why):
    chat = make()
    assert chat.note.startswith("toolrl's") and why in chat.note
    text = chat.render([*SAMPLE_QUESTION, Turn("", calls=[SAMPLE_CALL]).to_message(), *result("Sunny")], SAMPLE_TOOLS)
    assert all(text.count(part) == 1 for part in ("Sample description", "Sample Town", "Sunny"))
    assert ChatFormat(chat.tokenizer).template == chat.template  # as when a checkpoint is loaded


def test_native_is_refused_where_there_is_none():
    with pytest.raises(InputError, match="drops tool schemas"):
        ChatFormat(tiny.tokenizer(), tool_format="native")


def test_the_template_takes_openai_shaped_messages():
    chat = ChatFormat(tiny.tokenizer())
    ours = Turn("", calls=[SAMPLE_CALL]).to_message()
    function = {"name": SAMPLE_CALL.name, "arguments": json.dumps(SAMPLE_CALL.arguments)}
    theirs = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}
    assert chat.render([*SAMPLE_QUESTION, theirs], SAMPLE_TOOLS) == chat.render([*SAMPLE_QUESTION, ours], SAMPLE_TOOLS)


@pytest.mark.parametrize("name", [None, tiny.SMOL, "HuggingFaceTB/SmolLM3-3B"])
def test_no_added_token_can_be_spelled_by_a_task_or_a_tool(name):
    chat = ChatFormat(tiny.downloaded_tokenizer(name)) if name else family("qwen3")
    added = chat.tokenizer.get_added_vocab()

    def context(text):
        transcript = Transcript(chat, [{"role": "user", "content": text}], SAMPLE_TOOLS)
        transcript.add(Turn("", calls=[SAMPLE_CALL], output_ids=[chat.end_of_turn], observations=result(text)))
        return transcript.ids

    hostile = "Tromsø" + "".join(added) + "."
    controls = [[token for token in context(text) if token in added.values()] for text in (hostile, "plain")]
    assert controls[0] == controls[1]
    assert chat.decode(context(hostile)).count(hostile) == 2


def test_the_saved_template_renders_what_training_did():
    chat = ChatFormat(tiny.tokenizer(tiny.bundled_template("qwen3")), options={"enable_thinking": False})
    served = chat.tokenizer.apply_chat_template(SAMPLE_QUESTION, add_generation_prompt=True, tokenize=False)
    assert served == chat.render(SAMPLE_QUESTION, []) and served.endswith("</think>\n\n")
    assert ChatFormat(chat.tokenizer).template == tiny.bundled_template("qwen3")


@pytest.mark.parametrize("tool_prompt", ["compact", "names"])
@pytest.mark.parametrize("name", [*FAMILIES, "gemma3"])
def test_a_short_tool_prompt_is_in_the_saved_template(name, tool_prompt):
    stops = FAMILIES[name][1] if name in FAMILIES else ["<end_of_turn>"]
    full, chat = family(name, stops), family(name, stops, tool_prompt=tool_prompt)
    text = chat.render(SAMPLE_QUESTION, SAMPLE_TOOLS)
    assert (
        len(text) < len(full.render(SAMPLE_QUESTION, SAMPLE_TOOLS)) and "Where." not in text and "sample_tool" in text
    )
    assert ("(place, days?: integer) Sample description." in text) == (tool_prompt == "compact")
    served = chat.tokenizer.apply_chat_template(
        SAMPLE_QUESTION, SAMPLE_TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert served == text and read(chat, written(chat, Turn("", calls=[SAMPLE_CALL]))).calls == [SAMPLE_CALL]
    assert ChatFormat(chat.tokenizer, chat.stop_ids, tool_prompt=tool_prompt).template == chat.template
    assert ChatFormat(chat.tokenizer, chat.stop_ids).template == full.template


def test_a_compact_prompt_shows_choices_and_nested_types():
    place = {"properties": {"town": {"type": "string"}, "near": {"$ref": "#/$defs/Place"}}, "required": ["town"]}
    properties = {
        "unit": {"$ref": "#/$defs/Unit"},
        "items": {"type": "array", "items": {"enum": ["a", "b"]}},
        "days": {"type": ["integer", "null"]},
        "at": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    }
    parameters = {"$defs": {"Unit": {"enum": ["c", "f"]}, "Place": place}, "properties": properties}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]
    text = ChatFormat(tiny.tokenizer(), tool_prompt="compact").render(SAMPLE_QUESTION, tools)
    assert "f(unit?: c|f, items?: [a|b], days?: integer, at?: {town, near?" in text
