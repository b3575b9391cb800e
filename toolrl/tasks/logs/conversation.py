"""Puts a log's messages together as turns, with each call's result."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from toolrl.episode import Message, ToolCall, ToolSchema, Turn
from toolrl.runtime.workers.jobs import as_text
from toolrl.tasks.logs.messages import Result, Said
from toolrl.tasks.logs.values import Unusable, decoded, tagged
from toolrl.tasks.logs.written_calls import split_written_calls

_RESULT_IN_TEXT = ("<tool_response>", "Observation:")


@dataclass
class Conversation:
    """What has been said so far. Calls wait for their results, which clients log in any order."""

    said: list[Message | Turn] = field(default_factory=list)
    context: set[int] = field(default_factory=set)
    """The ids of turns that are not to be imitated."""
    _waiting: list[tuple[Any, ToolCall]] = field(default_factory=list)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def speak(self, role: str, text: str) -> None:
        if self._waiting:
            raise Unusable("a call has no result, yet the conversation goes on")
        if text.strip():
            self.said.append({"role": role, "content": text.strip()})

    def act(self, text: str, calls: list[tuple[Any, ToolCall]], is_target: bool = True) -> None:
        if not (text.strip() or calls):
            return
        last = self.said[-1] if self.said else None
        if not isinstance(last, Turn) or any(call.result is not None for call in last.calls):
            self.speak("assistant", "")
            self.said.append(last := Turn(""))
        last.content = f"{last.content}\n{text.strip()}".strip()  # some clients log a turn as several messages
        last.calls += [call for _, call in calls]
        self._waiting += calls
        self.context |= set() if is_target else {id(last)}

    def answer_all(self, text: str) -> bool:
        """One message may hold the results of several calls, as a list of `{name, results}`."""
        with contextlib.suppress(Unusable):
            results = decoded(text, "") if len(self._waiting) > 1 and text.lstrip()[:1] == "[" else ()
            if [isinstance(each, dict) and each.get("name") for each in results] == [c.name for _, c in self._waiting]:
                for each in results:
                    self.answer(None, each["name"], as_text(each.get("results", each)))
                return bool(results)
        return False

    def answer(self, call_id: Any, name: Any, text: str) -> None:
        by_id = [n for n, (own, _) in enumerate(self._waiting) if own == call_id is not None]
        loose = [n for n, (own, _) in enumerate(self._waiting) if own is None or call_id is None]
        if not (places := by_id or [n for n in loose if self._waiting[n][1].name == name] or loose):
            raise Unusable("a tool result answers no call")
        self._waiting.pop(places[0])[1].result = text


def _add_result(conversation: Conversation, result: Result) -> None:
    if conversation.answer_all(result.text):
        return
    is_tagged = result.text.lstrip().startswith("<tool_response>")
    for text in tagged("tool_response", result.text)[1] if is_tagged else [result.text]:
        conversation.answer(result.id, result.name, text)


def read_conversation(messages: list[Said], tools: list[ToolSchema] | None) -> Conversation:
    """System and user messages, and the assistant's turns with each call's result. The last calls may lack theirs."""
    conversation = Conversation()
    for said in messages:
        if said.role == "assistant":
            text, written = split_written_calls(said.text, tools, bool(said.calls))
            conversation.act(text, said.calls + written, said.is_target)
        elif said.calls:
            raise Unusable(f"a message of the {said.role} holds a call")
        for result in said.results:
            _add_result(conversation, result)
        if said.role == "user" and conversation.is_waiting and said.text.lstrip().startswith(_RESULT_IN_TEXT):
            _add_result(conversation, Result(None, None, said.text.strip().removeprefix("Observation:").strip()))
        elif said.role in ("system", "user") and (said.text.strip() or not said.results):
            conversation.speak(said.role, said.text)
    return conversation
