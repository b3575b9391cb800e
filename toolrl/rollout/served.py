"""Plays episodes with a model at an OpenAI-compatible URL, through that server's own template and call parser."""

import itertools
import json
import math
import re
import time
from typing import Any

from toolrl.chat.calls import JSON_IN_TAGS, BrokenCall, checked_call
from toolrl.envs.environment import Environment
from toolrl.envs.session import Session
from toolrl.episode import Message, StopReason, Turn, call_id
from toolrl.errors import WorkError
from toolrl.recipe.schema import Recipe
from toolrl.rollout.lanes import Job, Lanes, limit_reached, seed_of
from toolrl.tools.base import ToolError
from toolrl.tools.completions import Completions, Endpoint, Refused

_TOO_LONG = re.compile(r"context (length|window)|maximum context|(prompt|input) is too long", re.IGNORECASE)
_UNREAD_CALL = re.compile(r"</?tool_call>|<function=|<\|python_tag\|>")


def for_the_wire(messages: list[Message]) -> list[Message]:
    """Each turn numbers its calls from 0, and some servers want ids that never repeat."""
    sent, numbers, ids = [], itertools.count(), {}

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
    message, cut_off = choice["message"], choice.get("finish_reason") == "length"
    text = message.get("content") or ""
    inline = JSON_IN_TAGS.parse(text, [])
    turn = Turn(text, text.strip(), message.get("reasoning_content") or message.get("reasoning") or "", cut_off=cut_off)
    if _UNREAD_CALL.search(text.rpartition("</think>")[2]):  # the server's parser gave up, so a client would see text
        turn.problem = inline.problem or "the server did not read the call"
    else:
        turn.content, turn.reasoning = inline.content, turn.reasoning or inline.reasoning
    for function in [call["function"] for call in message.get("tool_calls") or ()]:
        arguments = function.get("arguments") or {}
        turn.text += f"\n{function['name']}({arguments})"
        try:
            turn.calls.append(
                checked_call(function["name"], json.loads(arguments) if type(arguments) is str else arguments)
            )
        except (ValueError, RecursionError) as error:
            turn.problem = str(error) if isinstance(error, BrokenCall) else "the arguments are not valid JSON"
    turn.text, turn.calls = turn.text.strip(), [] if cut_off else turn.calls
    turn.logprobs = [math.nan] * min(int((reply.get("usage") or {}).get("completion_tokens") or 0), 2**20)
    return turn


class ServedPlayer(Lanes):
    def __init__(
        self, recipe: Recipe, envs: list[Environment], endpoint: Endpoint, max_tokens: int | None = None
    ) -> None:
        super().__init__(recipe, envs, endpoint.concurrency)
        self._max_tokens = max_tokens or recipe.generation.max_new_tokens
        wait = envs[0].background.wait_for
        self._server = wait(Completions.open(endpoint, envs[0].resources))
        try:
            self.model = wait(self._server.model())
        except ToolError as error:
            raise WorkError(envs[0].secrets.hide(f"Can't use the server at {endpoint.url}: {error}")) from None

    async def _turns(self, number: int, job: Job, session: Session) -> StopReason:
        env, episode, started = job.env, session.episode, time.monotonic()
        tools = env.schemas(job.task)
        while True:
            body = {
                "messages": for_the_wire(episode.messages),
                "temperature": job.temperature,
                "top_p": 1.0,
                "max_tokens": self._max_tokens,
                "seed": seed_of(job.seed, len(episode.turns)) % 2**31,
            }
            try:
                turn = await env.background.run(self._server.ask(body | ({"tools": tools} if tools else {}), read_turn))
            except ToolError as error:
                if isinstance(error, Refused) and _TOO_LONG.search(str(error)):
                    return StopReason.CONTEXT_FULL
                return session.fail("the model's server failed", error)
            if reason := await env.background.run(session.respond(turn)) or limit_reached(env, episode, started):
                return reason
