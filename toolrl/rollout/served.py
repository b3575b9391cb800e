"""Plays episodes with a model at an OpenAI-compatible URL, through that server's own template and call parser."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from toolrl.chat.calls import JSON_IN_TAGS, BrokenCall, checked_call
from toolrl.envs.environment import Environment
from toolrl.episode import ChatRequest, Episode, Message, StopReason, ToolSchema, Turn, call_id
from toolrl.errors import ToolError, WorkError
from toolrl.recipe.schema import Recipe
from toolrl.rollout.policies import Policy, RolloutRequest, Sampler
from toolrl.runtime.faults import is_outage
from toolrl.runtime.openai_client import Endpoint, OpenAIClient, Refused, ServerError, require_words
from toolrl.runtime.seeds import seed_of

_SHORT_TEXT = 8
_UNREAD_CALL = re.compile(r"</?tool_call>|<function=|<\|python_tag\|>")


def wire_names(tools: list[ToolSchema]) -> dict[str, str]:
    """OpenAI takes only letters, digits, `_` and `-` in a tool's name, and data sets often have dots."""
    names = [tool["function"]["name"] for tool in tools]
    renamed: dict[str, str] = {}
    for name in names:
        if (base := re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]) != name:
            choices = itertools.chain([base], (f"{base[:58]}_{number}" for number in itertools.count(2)))
            renamed[name] = next(each for each in choices if each not in (*names, *renamed.values()))
    return renamed


def with_names(value: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """A tool's schema, a call, or a message that holds or answers one."""
    changed = {"name": names[value["name"]]} if value.get("name") in names else dict[str, Any]()
    changed |= {"function": with_names(value["function"], names)} if "function" in value else {}
    calls = value.get("tool_calls")
    return value | changed | ({"tool_calls": [with_names(call, names) for call in calls]} if calls else {})


def for_the_wire(messages: list[Message]) -> list[Message]:
    """Each turn numbers its calls from 0, and some servers want ids that never repeat."""
    sent = []
    numbers = itertools.count()
    ids = {}

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        ids[call.get("id")] = call_id(next(numbers))
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"id": ids[call.get("id")], "function": call["function"] | {"arguments": arguments}}

    for message in messages:
        message = {key: value for key, value in message.items() if key != "reasoning_content"}
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(renamed, message["tool_calls"]))
        elif message["role"] == "tool" and message.get("name") == "error":  # it answers no call, which servers refuse
            message = {"role": "user", "content": message["content"]}
        elif message["role"] == "tool" and message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message.get("tool_call_id")]
        sent.append(message)
    return sent


def read_turn(reply: dict[str, Any]) -> Turn:
    choice = reply["choices"][0]
    message = choice["message"]
    cut_off = choice.get("finish_reason") == "length"
    text = message.get("content") or ""
    inline = JSON_IN_TAGS.parse(text, [])
    turn = Turn(text, text.strip(), message.get("reasoning_content") or message.get("reasoning") or "", cut_off=cut_off)
    if _UNREAD_CALL.search(text.rpartition("</think>")[2]):  # the server's parser gave up, so a client would see text
        turn.problem = inline.problem or "the server did not read the call"
    else:
        turn.content = inline.content
        turn.reasoning = turn.reasoning or inline.reasoning
    for function in [call["function"] for call in message.get("tool_calls") or ()]:
        arguments = function.get("arguments") or {}
        turn.text += f"\n{function['name']}({arguments})"
        try:
            turn.calls.append(
                checked_call(function["name"], json.loads(arguments) if type(arguments) is str else arguments)
            )
        except (ValueError, RecursionError) as error:
            turn.problem = str(error) if isinstance(error, BrokenCall) else "the arguments are not valid JSON"
    turn.text = turn.text.strip()
    turn.calls = [] if cut_off else turn.calls
    turn.logprobs = [math.nan] * min(int((reply.get("usage") or {}).get("completion_tokens") or 0), 2**20)
    return turn


def _as_asked(request: ChatRequest, names: dict[str, str]) -> dict[str, Any]:
    """An agent's parameters, apart from how to sample."""
    body: dict[str, Any] = {"stop": list(request.stop)} if request.stop else {}
    if request.required:
        named = {"type": "function", "function": with_names({"name": request.required[0]}, names)}
        body["tool_choice"] = "required" if request.required[1:] or not request.tools[1:] else named
    if request.tools and not request.parallel_calls:
        body["parallel_tool_calls"] = False
    if request.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    return body


def _call_key(call: dict[str, Any]) -> str:
    arguments = call["function"].get("arguments") or {}
    return json.dumps([call["function"]["name"], json.loads(arguments) if type(arguments) is str else arguments])


class ServedSampler(Sampler):
    """A model at a URL, which takes and gives messages."""

    def __init__(self, recipe: Recipe, env: Environment, endpoint: Endpoint, max_tokens: int | None = None) -> None:
        """Its connection lasts as long as `env` does."""
        self.recipe = recipe
        self.max_batch = endpoint.concurrency
        self.max_tokens = max_tokens or recipe.generation.max_new_tokens
        self.may_reason = False  # Whether its cap is raised when reasoning uses it up. A baseline's is not.
        self.client = OpenAIClient(endpoint, env.resources)
        try:
            self.model = env.event_loop.wait_for(self.client.model())
        except ToolError as error:
            raise WorkError(env.secrets.hide(f"Can't use the server at {endpoint.url}: {error}")) from None

    def policy(self, number: int, request: RolloutRequest) -> contextlib.AbstractContextManager[Policy]:
        return contextlib.nullcontext(ServedPolicy(self, request))


class ServedPolicy(Policy):
    """Sends the whole conversation for each turn."""

    def __init__(self, sampler: ServedSampler, request: RolloutRequest) -> None:
        self._sampler = sampler
        self._request = request
        self._extras: dict[str, Any] = {}  # By call. Gemini signs its calls, and wants the signatures back.

    def _with_extras(self, message: Message) -> Message:
        calls = [call | self._extras.get(_call_key(call), {}) for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    async def next_turn(self, episode: Episode) -> Turn | StopReason:
        env = self._request.env
        asked = episode.pending
        messages, tools = (asked.messages, asked.tools) if asked else (episode.messages, env.schemas(episode.task))
        names = wire_names(tools)
        body = {
            "messages": [self._with_extras(with_names(message, names)) for message in for_the_wire(messages)],
            "temperature": self._request.temperature,
            "top_p": 1.0,
            "max_tokens": self._sampler.max_tokens,
            "seed": seed_of(self._request.seed, len(episode.turns)) % 2**31,
            **({"tools": [with_names(tool, names) for tool in tools]} if tools else {}),
            **(_as_asked(asked, names) if asked else {}),
        }

        def read(reply: dict[str, Any]) -> Turn:
            if self._sampler.may_reason:
                require_words(reply)
            turn = read_turn(reply)
            for sent in reply["choices"][0]["message"].get("tool_calls") or ():
                if "extra_content" in sent and not (turn.malformed or turn.cut_off):
                    self._extras[_call_key(sent)] = {"extra_content": sent["extra_content"]}
            for call in turn.calls:
                call.name = next((ours for ours, theirs in names.items() if theirs == call.name), call.name)
            return turn

        try:
            return await env.event_loop.run(self._ask(body, read))
        except ToolError as error:
            episode.leave_unscored(env.secrets.hide(f"the model's server failed: {error}"), is_outage(error))
            return StopReason.ENV_FAILED

    async def _ask(self, body: dict[str, Any], read: Callable[[dict[str, Any]], Turn]) -> Turn | StopReason:
        """A failure counts against the model if the server takes the same request with short texts."""
        try:
            return await self._sampler.client.ask(body, read)
        except Refused as error:
            if error.is_too_long or (error.status in (400, 422) and await self._takes_it_shortened(body)):
                return StopReason.CONTEXT_FULL
            raise
        except ServerError:
            if not await self._takes_it_shortened(body):
                raise
        try:
            return await self._sampler.client.ask(body, read)
        except ServerError:  # llama.cpp answers so when it can't parse the model's call
            return StopReason.ENV_CRASHED

    async def _takes_it_shortened(self, body: dict[str, Any]) -> bool:
        messages = [each | {"content": (each["content"] or "")[:_SHORT_TEXT]} for each in body["messages"]]
        try:
            return await self._sampler.client.ask(body | {"messages": messages, "max_tokens": 1}, bool)
        except ToolError:
            return False
