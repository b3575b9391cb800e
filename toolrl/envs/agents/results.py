"""What came of the model's calls. An agent runs its tools itself, so that has to be read from its next request."""

import itertools
import re

from toolrl.endpoint.histories import gist
from toolrl.episode import ChatRequest, Message, ToolCall, Turn, call_id
from toolrl.tools.executor import argument_problems, unknown_tool

# How the OpenAI Agents SDK, LangGraph, smolagents and Pydantic AI tell a model that its call has failed.
_FAILED = re.compile(
    r"\A(?:An error occurred while|(?:Call id: .*\n)?Error(?::| (?:executing|invoking|while|in)\b))"
    r"|Fix the errors and try again\.\s*\Z"
)


def _problem(call: ToolCall, request: ChatRequest) -> str | None:
    known = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.tools}
    if call.name not in known:
        return unknown_tool(call.name, list(known))
    try:
        return argument_problems(known[call.name], call.arguments)
    except Exception:  # the agent's schema is not valid JSON Schema, which is no fault of the call's
        return None


def _after(messages: list[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] in ("tool", "user"), messages))


def observe(turn: Turn, said: list[Message]) -> None:
    """Gives each call its result. One message in the user's role stands for them all."""
    assert turn.request is not None
    turn.observations = said
    by_id = {message["tool_call_id"]: message["content"] for message in said if message["role"] == "tool"}
    for position, call in enumerate(turn.calls):
        text = by_id.get(call_id(position), "") if by_id else said[0]["content"].removeprefix("Observation:\n")
        if (problem := _problem(call, turn.request)) or _FAILED.search(text):
            call.error = problem or text
        else:
            call.result = text


def observe_rewritten(turns: list[Turn], request: ChatRequest) -> None:
    """A history that was rewritten may still hold a call and its result, or at least end with that result."""
    waiting = [turn for turn in turns if turn.calls and not turn.observations]
    gists = [gist(message) for message in request.messages] if waiting else []
    for turn in waiting:
        assert turn.request is not None
        own, earlier = gist(turn.to_message()), [gist(message) for message in turn.request.messages]
        if gists == earlier:  # the same request again, so this turn's calls were not made
            continue
        said = []
        if own in gists:
            said = _after(request.messages[len(gists) - gists[::-1].index(own) :])
        elif turn is turns[-1] and request.tools == turn.request.tools and gists[: len(earlier)] == earlier:
            said = _after(request.messages[len(earlier) :][::-1])[::-1]
        if said:
            observe(turn, said)


def settle(turns: list[Turn], ended_well: bool) -> None:
    """An agent may end at a call, whose result the model then never sees."""
    for turn in (each for each in turns if not each.observations):
        assert turn.request is not None
        for call in turn.calls:
            if problem := _problem(call, turn.request):
                call.error = problem
            elif ended_well and turn is turns[-1]:
                call.result = ""
            else:
                call.error = "the agent sent no result"
