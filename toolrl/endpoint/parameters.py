"""What the two APIs' requests have in common, and how they become one `ChatRequest`."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from toolrl.endpoint.exchange import ApiError
from toolrl.episode import ChatRequest, Message, ToolSchema, call_id
from toolrl.tasks.schemas import DEEPEST_SCHEMA, is_too_deep

# These ask for bookkeeping, or hint at effort. A reply is right without them.
_WITHOUT_EFFECT = {
    *("user", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "reasoning", "reasoning_effort"),
}
_OTHER_SAMPLING = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "repetition_penalty": 1}
_OTHER_SAMPLING |= {"top_k": 0, "min_p": 0}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def unsupported(param: str, why: str = "") -> ApiError:
    return ApiError(f"toolrl can't honour `{param[:80]}`. {why}".strip(), param[:80], "unsupported_parameter")


class Parameters(BaseModel):
    """A request's body. A null is taken as left out."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    only_as: ClassVar[dict[str, Any]] = {}
    """Parameters that are taken at one value alone."""

    model: str = "toolrl"
    stream: bool = False
    stream_options: dict[str, Any] = Field(default_factory=dict)
    store: bool = True
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    top_logprobs: int = Field(0, ge=0, le=20)

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            found = cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise ApiError(f"`{problem['loc'][0]}`: {problem['msg']}.", str(problem["loc"][0])) from None
        for name, value in (found.model_extra or {}).items():
            if name not in _WITHOUT_EFFECT and name not in _OTHER_SAMPLING and value != cls.only_as.get(name):
                raise unsupported(name, f"Only {json.dumps(cls.only_as[name])} works." if name in cls.only_as else "")
        return found

    def request(
        self, messages: list[Message], form: Any, max_tokens: int | None, stop: tuple[str, ...] = ()
    ) -> ChatRequest:
        """`form` is the `response_format`, in either API's shape."""
        tools = [_tool(tool) for tool in self.tools]
        names = [tool["function"]["name"] for tool in tools]
        choice, allowed = _mode_and_allowed(self.tool_choice, names)
        required = _required_tools(choice, allowed or names)
        strict = [name for name, tool in zip(names, self.tools, strict=True) if _inner(tool, "function").get("strict")]
        extra = self.model_extra or {}
        return ChatRequest(
            plain_messages(messages),
            [] if self.tool_choice == "none" else tools,
            required,
            self.parallel_tool_calls and isinstance(choice, str),
            _schema(form),
            stop,
            max_tokens,
            {"temperature": self.temperature, "top_p": self.top_p, "seed": self.seed}
            | {name: extra[name] for name, neutral in _OTHER_SAMPLING.items() if extra.get(name, neutral) != neutral},
            tuple(allowed) or None,
            tuple(strict),
        )


def _inner(value: dict[str, Any], key: str) -> dict[str, Any]:
    """Chat Completions nests what Responses has flat."""
    return value[key] if isinstance(value.get(key), dict) else value


def _tool(tool: dict[str, Any]) -> ToolSchema:
    if tool.get("type", "function") != "function":
        raise unsupported("tools", f"A tool must be a `function`, not a `{str(tool['type'])[:40]}`.")
    function = _inner(tool, "function")
    name = function.get("name")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not (name and isinstance(name, str) and isinstance(description, str) and isinstance(parameters, dict)):
        raise ApiError("A tool needs a `name`, and `parameters` that are a JSON Schema.", "tools")
    if not isinstance(parameters.get("properties", {}), dict):
        raise ApiError(f"The `properties` of `{name[:80]}` must be an object.", "tools")
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _mode_and_allowed(choice: str | dict[str, Any], names: list[str]) -> tuple[str | dict[str, Any], list[str]]:
    """`allowed_tools` is a plain choice, among some of the tools."""
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return choice, []
    mode, listed = (_inner(choice, "allowed_tools").get(key) for key in ("mode", "tools"))
    is_list = isinstance(listed, list) and all(isinstance(each, dict) for each in listed)
    allowed = [_inner(each, "function").get("name") for each in listed or ()] if is_list else []
    if mode not in ("auto", "required") or not allowed or any(name not in names for name in allowed):
        raise ApiError("`allowed_tools` needs a `mode`, `auto` or `required`, and some of the `tools`.", "tool_choice")
    return mode, list(map(str, allowed))


def _required_tools(choice: str | dict[str, Any], names: list[str]) -> tuple[str, ...]:
    if choice in ("auto", "none"):
        return ()
    if choice == "required":
        if not names:
            raise ApiError("`tool_choice` is `required`, and there are no `tools`.", "tool_choice")
        return tuple(names)
    if not isinstance(choice, dict) or choice.get("type") != "function":
        raise unsupported("tool_choice", "Give `auto`, `none`, `required`, `allowed_tools` or one function.")
    if (name := _inner(choice, "function").get("name")) not in names:
        raise ApiError(f"`tool_choice` names `{str(name)[:80]}`, which is not among the `tools`.", "tool_choice")
    return (name,)


def _schema(form: Any) -> dict[str, Any] | None:
    kind = form.get("type", "text") if isinstance(form, dict) else "text" if form is None else None
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    if kind != "json_schema" or not isinstance(schema := _inner(form, "json_schema").get("schema"), dict):
        raise unsupported("response_format", "Give `text`, `json_object`, or `json_schema` with a `schema`.")
    if is_too_deep(schema):
        raise unsupported("response_format", f"Its schema is over {DEEPEST_SCHEMA} levels deep, with its references.")
    from llguidance import LLMatcher

    leniency: Any = {} if _inner(form, "json_schema").get("strict") else {"lenient": True, "coerce_one_of": True}
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), leniency)):
        raise unsupported("response_format", f"Its schema can't be enforced: {problem[:300]}")
    return schema


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
            raise ApiError(f"The model reads only text, and a message holds `{kind[:40]}`.", "messages")
        texts.append(text)
    return "\n".join(texts)


def _call(call: Any, position: int) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError("Each of `tool_calls` needs a `function` with a `name`.", "messages")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"The arguments of a call to `{function['name'][:80]}` are not a JSON object.", "messages")
    return {"id": call_id(position), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _place_of(message: Message, messages: list[Message]) -> int:
    """A result goes in the order of the calls, as a template shows no ids."""
    place = len(messages)
    while message["role"] == "tool" and messages[place - 1].get("tool_call_id", "") > message["tool_call_id"]:
        place -= 1
    return place


def plain_messages(sent: list[Message]) -> list[Message]:
    """In the one form that toolrl writes, whatever ids, spacing and empty fields the client has."""
    messages: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    for each in sent:
        if (role := _ROLES.get(str(each.get("role")))) is None:
            raise ApiError(f"A message's `role` must be one of {', '.join(_ROLES)}.", "messages")
        message: Message = {"role": role, "content": text_of(each.get("content"))}
        if role == "assistant":
            message["content"] = message["content"].strip()
            if reasoning := each.get("reasoning_content") or each.get("reasoning"):
                message["reasoning_content"] = text_of(reasoning)
            if not isinstance(calls := each.get("tool_calls") or [], list):
                raise ApiError("`tool_calls` must be a list.", "messages")
            if calls:
                message["tool_calls"] = [_call(call, position) for position, call in enumerate(calls)]
            unanswered = [
                (call.get("id"), ours) for call, ours in zip(calls, message.get("tool_calls", ()), strict=True)
            ]
        elif role == "tool":
            if not unanswered:
                raise ApiError("A `tool` message must answer a call of the assistant's last message.", "messages")
            place = next((n for n, (theirs, _) in enumerate(unanswered) if theirs == each.get("tool_call_id")), 0)
            _, call = unanswered.pop(place)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        elif role == "system" and not message["content"].strip():
            continue
        elif role == "system" and [earlier["role"] for earlier in messages] == ["system"]:  # many templates take one
            message["content"] = f"{messages.pop()['content']}\n\n{message['content']}"
        messages.insert(_place_of(message, messages), message)
    if not messages:
        raise ApiError("There are no messages.", "messages")
    return messages
